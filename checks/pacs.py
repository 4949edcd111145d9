"""Checks the first losses of a short slice of real PACS, if FEDDG_DATA holds it."""

import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

import feddg
from checks.reproduce import first_loss, mismatches
from feddg.data.benchmarks import BENCHMARKS
from feddg.data.download import local_copy, obtain
from feddg.errors import FedDGError
from feddg.files import file_digest, read_json, write_json
from stages.common import start

EXPECTED = Path(__file__).with_name("expected_pacs.json")
_PER_CLASS = 10
_SETTINGS = {"precision": "fp32", "image_size": 64, "rounds": 2, "local_steps": 3}


def pacs(update: Annotated[bool, typer.Option("--update", help="Rewrite the expected numbers.")] = False) -> None:
    """Train fedavg and mcsad briefly on ten images of each domain and class, and compare their first losses."""
    if local_copy(BENCHMARKS["pacs"]) is None:
        typer.echo("Skipped: FEDDG_DATA holds no PACS.")
        return
    with TemporaryDirectory() as scratch:
        data = Path(scratch, "slice")
        groups: dict[Path, dict[str, Path]] = defaultdict(dict)
        # Chosen and named by content, so that every packaging of PACS gives the same slice.
        for found in obtain(BENCHMARKS["pacs"], Path(scratch)).images:
            groups[data / found.domain / found.label][file_digest(found.file) + found.file.suffix] = found.file
        for folder, files in groups.items():
            folder.mkdir(parents=True)
            for name in sorted(files)[:_PER_CLASS]:
                shutil.copyfile(files[name], folder / name)
        run = partial(feddg.run, data, Path(scratch, "out"), settings=_SETTINGS, held_out="sketch")
        losses = {f"{name} without sketch": first_loss(run(experiment=name)[0]) for name in ("fedavg", "mcsad")}
    if update:
        write_json(EXPECTED, losses)
    if wrong := mismatches(losses, read_json(EXPECTED)):
        raise FedDGError("\n  - ".join([f"PACS differs from {EXPECTED.name}:", *wrong]))
    typer.echo("The slice of PACS matches.")


if __name__ == "__main__":
    start(pacs)
