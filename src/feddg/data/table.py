"""Reads a CSV of path, domain and label, as spreadsheets save it. Every cell stays text."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from feddg.data.remarks import counted, some
from feddg.data.scan import Found, Listing, clean_name
from feddg.data.sides import not_sites, side_named
from feddg.errors import FedDGError

SUFFIXES = (".csv", ".tsv")
_NEEDED = ("path", "domain", "label")
_COLUMNS = (*_NEEDED, "split", "group")

# A line's number and its cells.
Row = tuple[int, list[str]]


def read_table(table: Path, *, one_site: bool = False) -> Listing:
    """Paths are relative to the file's folder. With `one_site`, the domain column may be absent."""
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FedDGError(f"{table} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    header, rows = _rows(table, text, one_site)
    images: dict[Path, tuple[int, Found]] = {}
    repeats = []
    for line, cells in _by_column(table, header, rows):
        found = _found(table, line, cells)
        first_line, first = images.setdefault(found.file, (line, found))
        if (first.domain, first.label) != (found.domain, found.label):
            raise FedDGError(f"lines {first_line} and {line} of {table} give {found.path} different domains or labels")
        if (first.side, first.group) != (found.side, found.group):
            raise FedDGError(f"lines {first_line} and {line} of {table} give {found.path} different splits or groups")
        if first_line != line:
            repeats.append(f"line {line} repeats line {first_line}")
    if not images:
        raise FedDGError(f"{table} lists no images")
    remarks = _unused_columns(table, header, rows)
    if repeats:
        remarks.append(f"{counted(len(repeats), 'line')} of {clean_name(table.name)} left out: {some(repeats)}")
    domains = {found.domain for _, found in images.values()}
    if len(domains) > 1 and all(map(side_named, domains)) and not one_site:
        raise FedDGError(f"in {table}, {not_sites(domains)}")
    return Listing([found for _, found in images.values()], remarks)


def _found(table: Path, line: int, cells: dict[str, str]) -> Found:
    if empty := next((column for column in _NEEDED if cells.get(column) == ""), None):
        raise FedDGError(f"line {line} of {table} has no {empty}")
    path = cells["path"].replace("\\", "/")
    spellings = [table.parent / spelling for spelling in (path, clean_name(path), unicodedata.normalize("NFD", path))]
    if (file := next((file for file in spellings if file.is_file()), None)) is None:
        raise FedDGError(f"line {line} of {table} names {path}, and there is no file {spellings[0]}")
    side = side_named(split := cells.get("split", ""))
    if split and not side:
        raise FedDGError(
            f"line {line} of {table} has the split {split!r}: write train, validation or test, leave the cell empty "
            "for a random side, or rename the column to have it ignored"
        )
    path, domain, label = map(clean_name, (Path(path).as_posix(), cells.get("domain", table.stem), cells["label"]))
    return Found(file, path, domain, label, group=clean_name(cells.get("group", "")) or None, side=side)


def _unused_columns(table: Path, header: list[str], rows: list[Row]) -> list[str]:
    filled = {number for _, cells in rows for number, cell in enumerate(cells) if cell}
    unused = [header[number] or f"column {number + 1}" for number in sorted(filled) if header[number] not in _COLUMNS]
    if not unused:
        return []
    return [
        f"{counted(len(unused), 'column')} of {clean_name(table.name)} not used: {some(unused, most=20)}. "
        f"Those that feddg reads are {', '.join(_COLUMNS)}"
    ]


def _rows(table: Path, text: str, one_site: bool) -> tuple[list[str], list[Row]]:
    """The header, which is the first row to name the columns under whichever delimiter it uses, and the rows below."""
    needed = {"path", "label"} if one_site else set(_NEEDED)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise FedDGError(f"cannot read line {reader.line_num} of {table}: {error}") from error
        for position, (_, cells) in enumerate(rows):
            if needed <= set(header := [cell.lower() for cell in cells]):
                return header, rows[position + 1 :]
    raise FedDGError(f"{table} has no header row with the columns path, domain and label")


def _by_column(table: Path, header: list[str], rows: list[Row]) -> Iterator[tuple[int, dict[str, str]]]:
    if twice := next((column for column in _COLUMNS if header.count(column) > 1), None):
        raise FedDGError(f"{table} has two columns named {twice}")
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise FedDGError(f"line {line} of {table} has more cells than the header: quote any that holds a delimiter")
        if any(cells) and [cell.lower() for cell in cells] != header:
            padded = cells + [""] * len(header)
            yield line, {column: padded[header.index(column)] for column in _COLUMNS if column in header}
