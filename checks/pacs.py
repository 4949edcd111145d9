"""Checks the numbers of a short slice of real PACS, if FEDDG_DATA holds it."""

import shutil
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

import feddg
from checks.numbers import largest_deviations, mismatches, numbers_of, write_expected
from feddg.data.benchmarks import BENCHMARKS
from feddg.data.download import local_copy, obtain
from feddg.errors import FedDGError
from feddg.files import file_digest, read_json
from stages.common import start

EXPECTED = Path(__file__).with_name("expected_pacs.json")
_PER_CLASS = 10
_SETTINGS = {"precision": "fp32", "image_size": 64, "rounds": 2, "local_steps": 3}


def pacs(update: Annotated[bool, typer.Option("--update", help="Rewrite the expected numbers.")] = False) -> None:
    """Train fedavg and mcsad briefly on ten images of each domain and class, and compare their numbers."""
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
        numbers = numbers_of(
            feddg.run(data, Path(scratch, "out"), experiment=name, settings=_SETTINGS, held_out="sketch")[0]
            for name in ("fedavg", "mcsad")
        )
    if update:
        write_expected(EXPECTED, numbers)
    if wrong := mismatches(numbers, expected := read_json(EXPECTED)):
        raise FedDGError("\n  - ".join([f"PACS differs from {EXPECTED.name}:", *wrong]))
    typer.echo(f"The slice of PACS matches. The largest deviations:\n{largest_deviations(numbers, expected)}")


if __name__ == "__main__":
    start(pacs)
