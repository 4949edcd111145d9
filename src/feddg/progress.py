"""Text for a terminal. Progress and remarks go to standard error."""

import mmap
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# Its monitor is a thread, and its lock is shared with forks. Either could leave a forked worker waiting for good.
tqdm.monitor_interval = 0
tqdm.set_lock(threading.RLock())

# The time left is first said after this many seconds or this share of the work.
_FORECAST_SECONDS, _FORECAST_SHARE = 15, 0.1
_LOG_SECONDS = 60


def progress(items: Iterable[Any] | None, label: str, **bar: Any) -> "tqdm[Any]":
    """A bar with the time left. It appears after a second, and updates rarely in a log file."""
    bar["disable"] = bar.get("disable") or bool(_meters)
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, desc=label, delay=1, mininterval=interval, maxinterval=60, smoothing=0.05, **bar)


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


class Meter:
    """One bar for the work of this process and of its forks, which count it in shared memory."""

    def __init__(self, label: str, total: float) -> None:
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        self._bar = tqdm(desc=label, total=total, bar_format=shape, leave=False, disable=None if total else True)
        self._label, self._total, self._owner = label, total, os.getpid()
        self._said: float | None = None
        # The work done; and when the first of it was done and how much that was, since it includes the start-up.
        self._shared: Any = memoryview(mmap.mmap(-1, 24)).cast("d")

    def add(self, work: float) -> None:
        if not self._shared[1]:
            self._shared[1], self._shared[2] = time.monotonic(), work
        self._shared[0] += work
        self.show()

    def reach(self, work: float) -> None:
        """For work that was done where it could not be counted."""
        if work > self._shared[0]:
            self.add(work - self._shared[0])

    def show(self) -> None:
        done, since, first = self._shared
        if os.getpid() != self._owner or not first < done < self._total:
            return
        elapsed = time.monotonic() - since
        left = duration(elapsed * (self._total - done) / (done - first))
        if self._said is None:
            is_due = elapsed > _FORECAST_SECONDS or done > _FORECAST_SHARE * self._total
        else:
            # A log file has no bar, and gets a line now and then.
            is_due = self._bar.disable and elapsed > self._said + _LOG_SECONDS
        if is_due:
            self._said = elapsed
            say(f"About {left} left for {self._label}; {done / self._total:.0%} is done.")
        if not self._bar.disable:
            self._bar.set_postfix_str(f"{left} left", refresh=False)
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        self._bar.close()


_meters: list[Meter] = []


@contextmanager
def metering(label: str, total: float) -> Iterator[Meter]:
    """Meanwhile it is the only bar, and `count_work` moves it."""
    _meters.append(meter := Meter(label, total))
    try:
        yield meter
    finally:
        _meters.pop().close()


def count_work(work: float) -> None:
    for meter in _meters[-1:]:
        meter.add(work)


def show_work() -> None:
    for meter in _meters[-1:]:
        meter.show()


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def aligned(rows: Sequence[Sequence[object]]) -> list[str]:
    """Lines of a table, with its first column to the left and the others to the right."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]
