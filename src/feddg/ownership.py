"""feddg replaces a file only if it wrote that file, and nobody has changed it since."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from feddg.errors import FedDGError
from feddg.files import file_digest, scratch_folder, write_json

LEDGER = ".feddg-written.json"
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
_SIGNATURE_BYTES = 1 << 20

# How files start that feddg wrote without a ledger, by the pattern of their names.
_OF_A_RUN = {
    "index.html": rb"\s*<!doctype html>.*<title>feddg on ",
    "results.csv": rb"experiment,dataset,held_out,seed,accuracy,source_val,n_test,rounds,image_size,",
    "tables.csv": rb"table,dataset,method,kind,column,value\n",
    "tables.md": rb"# feddg on ",
    "*.tex": rb"\\begin{table\*}\n\\centering\n\\caption{[^\n]*\n(\\label[^\n]*\n)?"
    rb"\\begin{adjustbox}.*round chosen on source validation",
    "all-tables.tex": rb"\\documentclass{article}\n\\usepackage{booktabs,adjustbox}\n",
    "tex/figure-*.tex": rb"\\begin{figure}\n\\centering\n\\includegraphics",
    "tex/figure-*.pdf": rb"%PDF.*Matplotlib pdf backend",
    "metrics.json": rb"{\n.*\"megabytes_up\"",
    "curves/*.csv": rb"round,source_val,source_loss,loss\n",
    "model.json": rb"{\n \"format\": .*\"weights_sha256\".*\"frozen_sha256\"",
    "README.md": rb"# [^\n]*\n\n([^\n]+\n\n)*An image classifier made by feddg\.",
}
_OF_PREDICT = {
    "*.csv": rb"path,label,confidence(\n|,unfamiliar,(positive,)?\"?p\()",
    "*.json": rb"\[\n {\n  \"path\": [^\n]*\n  \"label\": [^\n]*\n  \"confidence\": [\d.]+(\n }|,\n  \"unfamiliar\")",
    "*.onnx": rb"\x08.\x12\x05feddg",
}


class Ledger:
    """The hashes of the files that feddg wrote in one folder, and `notes` about them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._hashes: dict[str, list[str]] = {}
        self.notes: dict[str, Any] = {}
        try:
            stored = json.loads((folder / LEDGER).read_bytes())
            self._hashes, self.notes = dict(stored["files"]), dict(stored["notes"])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            # Without it, files are known by their contents.
            pass

    def check(self, names: Iterable[str]) -> None:
        """Refuse unless all that these files and folders hold is feddg's own."""
        for file in (file for name in names for file in files_under(self.folder / name)):
            hashes = self._hashes.get(file.relative_to(self.folder).as_posix())
            if file.is_symlink() or not file.is_file() or not (hashes or _has_signature(file, _OF_A_RUN | _OF_PREDICT)):
                raise FedDGError(f"feddg did not write {file}, and would replace it: move it, or choose another --out")
            if hashes and file_digest(file) not in hashes:
                raise FedDGError(f"{file} has changed since feddg wrote it: move it, or choose another --out")

    def expect(self, hashes: Mapping[str, str]) -> None:
        """Before files are replaced. Both their old and their new contents then pass, wherever a kill comes."""
        for name, new in hashes.items():
            old = [file_digest(self.folder / name)] if (self.folder / name).is_file() else []
            self._hashes[name] = list(dict.fromkeys([*old, new]))
        self.save()

    def save(self) -> None:
        write_json(self.folder / LEDGER, {"files": self._hashes, "notes": self.notes})

    def settle(self) -> None:
        """After files were replaced."""
        self._hashes = {name: hashes for name, hashes in self._hashes.items() if (self.folder / name).exists()}
        self.save()


def check_replaceable(file: Path) -> None:
    """For the output of `predict`, `explain` or `export`, which may not replace a report's or a model's file either."""
    Ledger(file.parent).check([file.name])
    if file.exists() and not (file.is_file() and _has_signature(file, _OF_PREDICT)):
        raise FedDGError(f"{file} is not an earlier output of this command: choose another --out")


@contextmanager
def replacing_own(file: Path) -> Iterator[BinaryIO]:
    """What the block writes takes the place of `file` if the block ends without error."""
    with scratch_folder(file.parent) as scratch:
        with (fresh := scratch / "new").open("wb") as opened:
            yield opened
            opened.flush()
            os.fsync(opened.fileno())
        check_replaceable(file)
        Ledger(file.parent).expect({file.name: file_digest(fresh)})
        fresh.replace(file)


def files_under(path: Path) -> Iterator[Path]:
    """A link counts as a file, wherever it leads."""
    if path.is_dir() and not path.is_symlink():
        yield from (
            file for entry in sorted(path.iterdir()) if entry.name not in _LITTER for file in files_under(entry)
        )
    elif path.is_symlink() or path.exists():
        yield path


def _has_signature(file: Path, signatures: Mapping[str, bytes]) -> bool:
    if file.name in ("weights.safetensors", "statistics.safetensors", "pictures.txt"):
        return (description := file.with_name("model.json")).is_file() and _has_signature(description, signatures)
    if file.suffix.lower() == ".png":
        from feddg.evaluation.sheets import is_sheet

        return is_sheet(file)
    with file.open("rb") as opened:
        start = opened.read(_SIGNATURE_BYTES)
    named = file.with_suffix(file.suffix.lower())
    return any(named.match(name) and re.match(pattern, start, re.DOTALL) for name, pattern in signatures.items())
