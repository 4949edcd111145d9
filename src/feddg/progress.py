"""What long work prints, all of it to standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, label: str, **bar: Any) -> "tqdm[Any]":
    """A bar with the time left. It appears after a second, and updates rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, desc=label, delay=1, mininterval=interval, maxinterval=60, smoothing=0.05, **bar)


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
