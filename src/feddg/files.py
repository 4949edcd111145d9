"""Atomic writes, JSON and hashes."""

import csv
import hashlib
import io
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from feddg.errors import FedDGError


def write_file(path: Path, content: bytes | str) -> None:
    """Replace `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` if the block ends without error."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".", suffix=".partial") as scratch:
        fresh = Path(scratch, "new")
        fresh.mkdir()
        try:
            yield fresh
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), error.filename or str(folder)) from error
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        fresh.rename(folder)


def copy_folder(source: Path, folder: Path) -> None:
    with building(folder) as fresh:
        shutil.copytree(source, fresh, dirs_exist_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_file(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise FedDGError(f"{path} is not valid JSON: {error}") from error


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a JSON file whose `format` is at most `version`."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise FedDGError(f"{path} is not a feddg {kind}: it has no format version")
    if content["format"] > version:
        raise FedDGError(f"{path} is a {kind} of format {content['format']}, from a newer feddg: upgrade to read it")
    return content


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()


def digest(*values: Any) -> str:
    """SHA-256 of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def work_directory(default: Path = Path(".work")) -> Path:
    """Where downloads, checkpoints, finished runs and the parts cache are kept."""
    return Path(os.environ.get("FEDDG_WORK") or default).expanduser().absolute()
