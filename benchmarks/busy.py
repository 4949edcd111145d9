"""Each stage of the demo on idle cores, and beside a process that keeps one core busy."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import Figures, seconds_of
from checks.checkout import copy_checkout, run_in

_STAGES = ("plan", "download demo", "split", "parts ccnet", "train demo mcsad", "evaluate demo", "tables")


def busy_machine(scratch: Path) -> Figures:
    idle = _time_stages(scratch / "idle")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            busy = _time_stages(scratch / "busy")
        finally:
            neighbour.kill()
    return {
        stage: {"idle_seconds": idle[stage], "busy_seconds": busy[stage], "slowdown": busy[stage] / idle[stage]}
        for stage in idle
    }


def _time_stages(folder: Path) -> dict[str, float]:
    python = partial(run_in, copy_checkout(folder), sys.executable, "-m", quiet=True)
    return {stage.split()[0]: seconds_of(partial(python, *f"stages.{stage}".split())) for stage in _STAGES}
