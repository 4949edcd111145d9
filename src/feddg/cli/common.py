"""The arguments that several commands share."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Data = Annotated[
    Path, Argument(help="Folders of <site>/<class>/<image>, an archive of them, or a label file (CSV, xlsx, Parquet).")
]
Model = Annotated[Path, Argument(help="A model's folder, or the output folder of `feddg run`.")]
Images = Annotated[list[Path], Argument(help="Image files, folders of them, or label files that list them.")]
AsJson = Annotated[bool, Option("--json", help="Write JSON.")]
Skip = Annotated[bool, Option("--skip-unreadable", help="Leave out images that cannot be read, and list them.")]


def _use_device(name: str | None) -> None:
    if name:
        os.environ["FEDDG_DEVICE"] = name


DeviceName = Annotated[
    str | None, Option("--device", callback=_use_device, help="auto, cpu, cuda, cuda:N or mps; FEDDG_DEVICE.")
]
Assignments = Annotated[
    list[str] | None, Option("-S", "--set", help="Change a setting, as in -S rounds=5. Repeatable.")
]


def json_text(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False)
