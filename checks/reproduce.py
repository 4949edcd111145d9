"""Runs the demo from an empty cache, in a copy of the checkout, and checks its numbers."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
import yaml

from checks.numbers import Numbers, largest_deviations, mismatches, numbers_of, write_expected
from feddg.errors import FedDGError
from feddg.evaluation.records import read_records
from feddg.files import read_json
from stages.common import EVALUATED, start

EXPECTED = Path(__file__).with_name("expected_demo.json")
_ASCENT = "(mean + eta * by_mean, deviation + eta * by_deviation)"
_FLIPPED = "mcsad without painted"


def reproduce(
    update: Annotated[bool, typer.Option("--update", help="Rewrite the expected numbers.")] = False,
    keep: Annotated[Path | None, typer.Option(help="A new folder to leave the finished copy in.")] = None,
) -> None:
    """Fail if a number is off, if a second `dvc repro` does anything, or if a flipped ascent step would pass."""
    with TemporaryDirectory() as scratch:
        copy, started = _copy_checkout(Path(scratch)), time.monotonic()
        _run(copy, "dvc", "repro")
        typer.echo(f"The demo took {(time.monotonic() - started) / 60:.1f} min.")
        if keep:
            shutil.copytree(copy, keep)
        found = _numbers(copy)
        if update:
            write_expected(EXPECTED, found)
        expected = read_json(EXPECTED)
        if wrong := mismatches(found, expected):
            raise FedDGError("\n  - ".join([f"the demo differs from {EXPECTED.name}:", *wrong]))
        typer.echo(f"{len(found)} runs match. The largest deviations:\n{largest_deviations(found, expected)}")
        if "Running stage" in _run(copy, "dvc", "repro", quiet=True):
            raise FedDGError("a second `dvc repro` ran a stage")
        _flip_the_ascent(copy)
        if not (tripped := mismatches({_FLIPPED: _numbers(copy)[_FLIPPED]}, {_FLIPPED: expected[_FLIPPED]})):
            raise FedDGError("the check of numbers passes with the ascent's sign flipped, so it proves nothing")
        typer.echo(f"With the ascent's sign flipped the check fails, as it must: {tripped[0]}")


def _copy_checkout(copy: Path) -> Path:
    listed = _run(Path(), "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", quiet=True)
    for file in map(Path, listed.split("\0")):
        if file.is_file() and file.parts[0] not in ("reports", "dvc.lock"):
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy / file)
    _run(copy, "git", "init", quiet=True)
    return copy


def _flip_the_ascent(copy: Path) -> None:
    source, params = copy / "src/feddg/methods/csa.py", copy / "params.yaml"
    source.write_text(source.read_text().replace(_ASCENT, _ASCENT.replace("+", "-")))
    only = {"only": {"experiments": ["mcsad"], "held_out": ["painted"]}}
    params.write_text(yaml.safe_dump(yaml.safe_load(params.read_bytes()) | only, sort_keys=False))
    for stage, *arguments in (["plan"], ["train", "demo", "mcsad"], ["evaluate", "demo"]):
        _run(copy, sys.executable, "-m", f"stages.{stage}", *arguments)


def _numbers(copy: Path) -> Numbers:
    return numbers_of(read_records(copy / EVALUATED / "demo/records"))


def _run(folder: Path, *command: str, quiet: bool = False) -> str:
    # No work directory from outside, since finished runs there would be reused.
    environment = {key: value for key, value in os.environ.items() if key not in ("FEDDG_WORK", "FEDDG_SCHEDULER")}
    done = subprocess.run(command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE if quiet else None)
    if done.returncode:
        raise FedDGError(f"`{' '.join(command)}` failed")
    return done.stdout or ""


if __name__ == "__main__":
    start(reproduce)
