"""Where independent work runs: in this process, in a local pool, or on a Dask cluster. No key depends on it."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from feddg.errors import FedDGError, require_extra
from feddg.progress import say

T = TypeVar("T")

# torch's seed and settings belong to the process, so a Dask worker's threads must take turns.
_TURN = threading.Lock()


@dataclass(frozen=True)
class Workers:
    # None for this process.
    executor: Executor | None = None
    count: int = 1

    def each(self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, T | Exception]]:
        """Each call's position and its result or its error, as they finish."""
        if self.executor is None:
            for position, arguments in enumerate(calls):
                try:
                    yield position, function(*arguments)
                except FedDGError as error:
                    yield position, error
            return
        futures = {self.executor.submit(_in_turn, function, *each): position for position, each in enumerate(calls)}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except Exception as error:  # Whatever went wrong on one worker, the others go on.
                yield futures[future], error

    def all(self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
        results = {}
        for position, outcome in self.each(function, calls):
            if isinstance(outcome, Exception):
                raise FedDGError(describe_failure(outcome)) from outcome
            results[position] = outcome
        return [results[position] for position in range(len(calls))]


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, FedDGError) else f"a worker failed with {type(error).__name__}: {error}"


@contextmanager
def open_workers(count: int | None = None, scheduler: str | None = None) -> Iterator[Workers]:
    """By default FEDDG_SCHEDULER, or else FEDDG_WORKERS processes, or else one per GPU."""
    if scheduler := scheduler or (None if count else os.environ.get("FEDDG_SCHEDULER")):
        with _cluster(scheduler) as workers:
            yield workers
        return
    given = str(count or os.environ.get("FEDDG_WORKERS") or torch.cuda.device_count() or 1)
    if not given.isdecimal() or int(given) < 1:
        raise FedDGError(f"FEDDG_WORKERS is {given!r}, and must be a whole number from 1")
    count = int(given)
    if count == 1:
        yield Workers()
        return
    context = multiprocessing.get_context("spawn")
    numbers = context.SimpleQueue()
    for number in range(count):
        numbers.put(number)
    threads = max(1, torch.get_num_threads() // count)
    pool = ProcessPoolExecutor(count, context, _start_worker, (numbers, threads))
    try:
        yield Workers(pool, count)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _cluster(address: str) -> Iterator[Workers]:
    require_extra("distributed", "dask")
    from distributed import Client

    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FedDGError(f"cannot reach the Dask scheduler at {address}: {error}") from error
    with client:
        if not (count := len(client.nthreads())):
            say(f"The scheduler at {address} has no worker yet. Start one with `dask worker {address}`.")
        yield Workers(client.get_executor(pure=False), max(count, 1))


def _start_worker(numbers: "multiprocessing.SimpleQueue[int]", threads: int) -> None:
    torch.set_num_threads(threads)
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(numbers.get() % gpus)


def _in_turn(function: Callable[..., T], *arguments: Any) -> T:
    with _TURN:
        return function(*arguments)
