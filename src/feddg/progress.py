"""Text for a terminal. Progress and remarks go to standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, label: str, **bar: Any) -> "tqdm[Any]":
    """A bar with the time left. It appears after a second, and updates rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, desc=label, delay=1, mininterval=interval, maxinterval=60, smoothing=0.05, **bar)


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def aligned(rows: Sequence[Sequence[object]]) -> list[str]:
    """Lines of a table, with its first column to the left and the others to the right."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]
