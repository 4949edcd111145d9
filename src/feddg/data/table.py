"""Reads a CSV of path, domain and label, as spreadsheets save it. Every cell stays text."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from feddg.data.scan import Found, Listing, clean_name
from feddg.errors import FedDGError

SUFFIXES = (".csv", ".tsv")
_COLUMNS = ("path", "domain", "label")


def read_table(table: Path, *, one_site: bool = False) -> Listing:
    """Paths are relative to the file's folder. With `one_site`, the domain column may be absent."""
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FedDGError(f"{table} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    images: dict[Path, tuple[int, Found]] = {}
    remarks = []
    for line, cells in _rows(table, text, one_site):
        if empty := next((column for column, cell in cells.items() if not cell), None):
            raise FedDGError(f"line {line} of {table} has no {empty}")
        path = cells["path"].replace("\\", "/")
        spellings = [
            table.parent / spelling for spelling in (path, clean_name(path), unicodedata.normalize("NFD", path))
        ]
        if (file := next((file for file in spellings if file.is_file()), None)) is None:
            raise FedDGError(f"line {line} of {table} names {path}, and there is no file {spellings[0]}")
        found = Found(file, *map(clean_name, (Path(path).as_posix(), cells.get("domain", table.stem), cells["label"])))
        first_line, first = images.setdefault(file, (line, found))
        if (first.domain, first.label) != (found.domain, found.label):
            raise FedDGError(f"lines {first_line} and {line} of {table} give {path} different domains or labels")
        if first_line != line:
            remarks.append(f"line {line} of {table.name} repeats line {first_line}, and is left out")
    if not images:
        raise FedDGError(f"{table} lists no images")
    return Listing([found for _, found in images.values()], remarks)


def _rows(table: Path, text: str, one_site: bool) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, which is the first row to name the columns, under whichever delimiter it uses."""
    needed = {"path", "label"} if one_site else set(_COLUMNS)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise FedDGError(f"cannot read line {reader.line_num} of {table}: {error}") from error
        for position, (_, cells) in enumerate(rows):
            if needed <= set(header := [cell.lower() for cell in cells]):
                return _by_column(table, header, rows[position + 1 :])
    raise FedDGError(f"{table} has no header row with the columns path, domain and label")


def _by_column(
    table: Path, header: list[str], rows: list[tuple[int, list[str]]]
) -> Iterator[tuple[int, dict[str, str]]]:
    if twice := next((column for column in _COLUMNS if header.count(column) > 1), None):
        raise FedDGError(f"{table} has two columns named {twice}")
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise FedDGError(f"line {line} of {table} has more cells than the header: quote any that holds a delimiter")
        if any(cells) and [cell.lower() for cell in cells] != header:
            padded = cells + [""] * len(header)
            yield line, {column: padded[header.index(column)] for column in _COLUMNS if column in header}
