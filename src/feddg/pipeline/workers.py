"""Where independent work runs: in this process, in local ones, or on a Dask cluster. No key depends on it."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from feddg.cores import count_from, most_processes, usable_cores
from feddg.device import DEVICE_VARIABLE, usable_cards
from feddg.errors import Diverged, FedDGError, require_extra
from feddg.forks import Forks, can_fork
from feddg.progress import say

T = TypeVar("T")

# torch's seed and settings belong to the process, so a Dask worker's threads must take turns.
_TURN = threading.Lock()


@dataclass(frozen=True)
class Workers:
    # None for this process, and for its forks if `count` is above 1.
    executor: Executor | None = None
    count: int = 1

    def each(self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, T | Exception]]:
        """Each call's position and its result or its error, as they finish."""
        if self.executor is not None:
            futures = {self.executor.submit(_in_turn, function, *call): place for place, call in enumerate(calls)}
            for future in as_completed(futures):
                try:
                    yield futures[future], future.result()
                except Exception as error:  # Whatever went wrong on one worker, the others go on.
                    yield futures[future], error
        elif min(self.count, len(calls)) > 1:
            with Forks(self.count, lambda position: function(*calls[position])) as forks:
                for position, outcome in forks.each((position,) for position in range(len(calls))):
                    # As in this process, a fault in the code is no failed run: it needs its traceback.
                    if isinstance(outcome, Exception) and not isinstance(outcome, FedDGError):
                        raise outcome
                    yield position, outcome
        else:
            for position, arguments in enumerate(calls):
                try:
                    outcome = function(*arguments)
                except FedDGError as error:
                    # Its traceback would keep the failed run's tensors, and their memory, from the next run.
                    outcome = (Diverged if isinstance(error, Diverged) else FedDGError)(str(error))
                yield position, outcome

    def all(self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
        results = {}
        for position, outcome in self.each(function, calls):
            if isinstance(outcome, Exception):
                raise FedDGError(describe_failure(outcome)) from outcome
            results[position] = outcome
        return [results[position] for position in range(len(calls))]

    def cores_for(self, calls: int) -> list[int]:
        """The processes that each call may use. The last ones, too few for all workers, share the spare cores."""
        if self.executor is not None:
            return [1] * calls
        last = calls % self.count
        return [1] * (calls - last) + [-(self.count // -max(last, 1))] * last


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, FedDGError) else f"a worker failed with {type(error).__name__}: {error}"


@contextmanager
def open_workers(count: int | None = None, scheduler: str | None = None) -> Iterator[Workers]:
    """By default FEDDG_SCHEDULER; or else FEDDG_WORKERS processes, or one for each GPU or core."""
    if scheduler := scheduler or (None if count else os.environ.get("FEDDG_SCHEDULER")):
        with _cluster(scheduler) as workers:
            yield workers
        return
    count = count or count_from("FEDDG_WORKERS")
    with _own_process(count) as workers:
        count = count or len(usable_cards())
        if workers.count > 1 or count < 2:
            yield workers
            return
        context = multiprocessing.get_context("spawn")
        cards, turns = usable_cards(), context.SimpleQueue()
        for number in range(count):
            turns.put(cards[number % len(cards)] if cards else None)
        threads = count_from("FEDDG_THREADS") or max(1, usable_cores() // count)
        pool = ProcessPoolExecutor(count, context, _start_worker, (turns, threads))
        try:
            yield Workers(pool, count)
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def own_workers() -> Iterator[Workers]:
    """This process and its forks, which unlike other processes need nothing of the script that calls feddg."""
    with _own_process(count_from("FEDDG_WORKERS")) as workers:
        yield workers


@contextmanager
def _own_process(count: int | None) -> Iterator[Workers]:
    """On one thread where forks can use the other cores, which gets more done and gives the same bits for any count."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads := count_from("FEDDG_THREADS") or (1 if can_fork() else min(before, usable_cores())))
    try:
        yield Workers(None, (count or min(usable_cores(), most_processes())) if can_fork() and threads == 1 else 1)
    finally:
        torch.set_num_threads(before)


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


def _start_worker(cards: "multiprocessing.SimpleQueue[int | None]", threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if (card := cards.get()) is not None:
        os.environ[DEVICE_VARIABLE] = f"cuda:{card}"


def _in_turn(function: Callable[..., T], *arguments: Any) -> T:
    with _TURN:
        # Dask also sets MKL_NUM_THREADS to 1, which torch would obey instead.
        torch.set_num_threads(count_from("OMP_NUM_THREADS") or usable_cores())
        return function(*arguments)
