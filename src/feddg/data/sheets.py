"""Reads a CSV, Excel or Parquet file into rows of text, as a spreadsheet would show them."""

import csv
import io
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from feddg.errors import FedDGError

_TEXT, _WORKBOOKS, _OTHER_WORKBOOKS = (".csv", ".tsv", ".txt"), (".xlsx", ".xlsm"), (".xls", ".ods", ".numbers")
SUFFIXES = (*_TEXT, *_WORKBOOKS, ".parquet", *_OTHER_WORKBOOKS)
# Rows. No header stands lower, and a long file that has none need not be parsed.
HEADER_WITHIN = 1000

# A line's number and its cells.
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Sheet:
    file: Path
    rows: list[Row]
    # In a workbook.
    title: str | None = None

    def __str__(self) -> str:
        return f"the sheet {self.title!r} of {self.file}" if self.title else str(self.file)


def is_table(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES and file.is_file()


def read_sheets(file: Path, has_header: Callable[[list[Row]], bool]) -> list[Sheet]:
    """Without blank rows and hidden or empty sheets. Text is split at the delimiter that gives it a header."""
    if (suffix := file.suffix.lower()) in _TEXT:
        return [Sheet(file, _delimited(file, has_header))]
    if suffix in _OTHER_WORKBOOKS:
        raise FedDGError(f"{file} is a kind of workbook that feddg does not read: save it as .xlsx or 'CSV UTF-8'")
    try:
        return list(_workbook(file)) if suffix in _WORKBOOKS else [Sheet(file, _parquet(file))]
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Both libraries meet damaged input with errors of any type.
        cause = " ".join(str(error).split())
        raise FedDGError(f"cannot read {file}: it is damaged, has a password or is no {suffix} ({cause})") from error


def _delimited(file: Path, has_header: Callable[[list[Row]], bool]) -> list[Row]:
    content = file.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise FedDGError(f"{file} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    readings = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, cells) for row in reader if any(cells := list(map(_text, row))))
        try:
            if has_header(first := list(islice(rows, HEADER_WITHIN))):
                return [*first, *rows]
        except csv.Error as error:
            raise FedDGError(f"cannot read line {reader.line_num} of {file}: {error}") from error
        readings.append(first)
    return max(readings, key=lambda rows: sum(len(cells) for _, cells in rows))


def _workbook(file: Path) -> Iterator[Sheet]:
    from openpyxl import load_workbook

    with warnings.catch_warnings(action="ignore"):
        book = load_workbook(file, data_only=True, keep_links=False)
    for sheet in book.worksheets:
        lines: dict[int, dict[int, str]] = defaultdict(dict)
        # Not by iter_rows, which would make every cell up to a stray format in the millionth row.
        for (line, column), cell in sheet._cells.items():
            if text := _shown(cell):
                lines[line][column] = text
        # A site or patient is often written once, in a cell merged down over its rows.
        for merged in sheet.merged_cells.ranges:
            if text := lines.get(merged.min_row, {}).get(merged.min_col, ""):
                for line in lines.keys() & range(merged.min_row, merged.max_row + 1):
                    lines[line][merged.min_col] = text
        if lines and sheet.sheet_state == "visible":
            columns = range(1, max(map(max, lines.values())) + 1)
            rows = [(line, [lines[line].get(column, "") for column in columns]) for line in sorted(lines)]
            yield Sheet(file, rows, sheet.title)


def _shown(cell: Any) -> str:
    text = _text(cell.value)
    if cell.data_type == "b":
        return text.upper()
    # The format 000 shows the number 7 as 007.
    has_zeros = cell.data_type == "n" and text.isdigit() and re.fullmatch("0+", cell.number_format)
    return text.zfill(len(cell.number_format)) if has_zeros else text


def _parquet(file: Path) -> list[Row]:
    from pyarrow import parquet, types

    with parquet.ParquetFile(file) as stored:
        # Others may hold whole images, or pandas's numbers of the rows.
        names = [
            field.name
            for field in stored.schema_arrow
            if not (types.is_nested(field.type) or types.is_binary(field.type) or field.name.startswith("__index"))
        ]
        columns = [map(_text, column.to_pylist()) for column in stored.read(names).columns]
    rows = enumerate(map(list, zip(*columns, strict=True)), start=1)
    return [(0, list(map(_text, names))), *((line, cells) for line, cells in rows if any(cells))]


def _text(value: object) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    # Pasted text brings characters of no width along.
    return str(value).replace("\u200b", "").replace("\ufeff", "").strip()
