"""Runs work in a process of its own, so that its memory and allocator settings are its own too."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from statistics import median
from typing import Any, TypeVar

import psutil
import torch

from feddg.device import Device

T = TypeVar("T")
Figures = dict[str, Any]


class Process(ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self.submit(os.getpid).result())
        # Mapped files aside.
        self.peak_gb = 0.0
        # Images a second, one for each repeat.
        self.rates: list[float] = []

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        future = self.submit(function, *arguments)
        while wait([future], timeout=0.05).not_done:
            memory = self._process.memory_info()
            self.peak_gb = max(self.peak_gb, round((memory.rss - getattr(memory, "shared", 0)) / 1e9, 2))
        return future.result()


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def comparison(ours: Process, baseline: Process, device: Device) -> Figures:
    """The median, lowest and highest of each side's rates."""
    hardware = device.describe()
    return {
        "ours": median(ours.rates),
        "baseline": median(baseline.rates),
        "unit": "images/s",
        "ratio": median(ours.rates) / median(baseline.rates),
        "precision": device.precision,
        "hardware": f"{hardware['device']}, {hardware['threads']} threads",
        "repeats": len(ours.rates),
        "ours_range": [min(ours.rates), max(ours.rates)],
        "baseline_range": [min(baseline.rates), max(baseline.rates)],
        "peak_gb": ours.peak_gb,
        "baseline_peak_gb": baseline.peak_gb,
    }


def matrix_gflops(device: Device) -> float:
    """The best of a few large products."""
    side, dtype = 2048, torch.bfloat16 if device.precision == "bf16" else torch.float32
    matrix = torch.randn(side, side, device=device.where, dtype=dtype)
    return 2 * side**3 / min(seconds_of(lambda: matrix @ matrix) for _ in range(5)) / 1e9
