"""Copies of this process that work side by side. A fork needs no imports, and no guard in the user's script."""

import ctypes
import gc
import io
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NoReturn

import torch

from feddg.errors import FedDGError
from feddg.progress import show_work

_SET_PARENT_DEATH_SIGNAL = 1
_POLL_SECONDS = 0.2


def can_fork() -> bool:
    """For a process of one thread, since OpenMP's do not survive a fork.

    Nor do those that autograd starts for a visible GPU, even an unused one. macOS's libraries allow no fork at all.
    """
    return sys.platform == "linux" and not torch.cuda.is_available()


class Forks:
    """Up to `count` processes that call `function`. Each sees memory as it was at its first call."""

    def __init__(self, count: int, function: Callable[..., Any]) -> None:
        self._count, self._function = count, function
        self._processes: dict[socket.socket, int] = {}

    def __enter__(self) -> "Forks":
        return self

    def __exit__(self, *_: object) -> None:
        for link in list(self._processes):
            self._stop(link)

    def each(self, calls: Iterable[tuple[Any, ...]], *, in_order: bool = False) -> Iterator[tuple[int, Any]]:
        """Each call's position and its result or its error. `in_order` holds only a few results back."""
        waiting, given = enumerate(calls), 0
        busy: dict[socket.socket, int] = {}
        done: dict[int, Any] = {}
        while True:
            while len(busy) < self._count >= len(done) and (call := next(waiting, None)):
                link = next((link for link in self._processes if link not in busy), None) or self._start()
                busy[link] = call[0]
                # A process that has died is noticed when its answer is read.
                with suppress(ConnectionError):
                    _send(link, call[1])
            if not busy:
                return
            show_work()
            ready = wait(list(busy), _POLL_SECONDS)
            for link in [link for link in busy if link in ready]:
                done[busy.pop(link)] = self._outcome(link)
            while done and (min(done) == given or not in_order):
                given += 1
                yield (position := min(done)), done.pop(position)

    def results(self, calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """In order. The first error is raised."""
        for _, outcome in self.each(calls, in_order=True):
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome

    def _outcome(self, link: socket.socket) -> Any:
        try:
            return _receive(link)
        except (EOFError, ConnectionError):
            self._stop(link)
            return FedDGError("a worker process was killed, perhaps for lack of memory: try FEDDG_WORKERS=1")

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        sys.stdout.flush()
        sys.stderr.flush()
        parent = os.getpid()
        if (process := os.fork()) == 0:
            self._serve(theirs, parent)
        theirs.close()
        self._processes[ours] = process
        return ours

    def _stop(self, link: socket.socket) -> None:
        process = self._processes.pop(link)
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)
        link.close()

    def _serve(self, link: socket.socket, parent: int) -> NoReturn:
        try:
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            # A collection would touch, and so copy, every object that it shares with its parent.
            gc.freeze()
            while os.getppid() == parent:
                arguments = _receive(link)
                try:
                    outcome = self._function(*arguments)
                except Exception as error:
                    outcome = _portable(error)
                sys.stdout.flush()
                _send(link, outcome)
                del arguments, outcome
        finally:
            os._exit(1)


def _portable(error: Exception) -> Exception:
    """With its traceback, which does not travel, as a note."""
    error.add_note(f"In a worker process:\n{traceback.format_exc()}")
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # Its class may be local, or need other arguments.
        return FedDGError(str(error)) if isinstance(error, FedDGError) else RuntimeError(traceback.format_exc())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor goes as its raw memory, so that it is not copied on the way and keeps its layout."""
        if not isinstance(value, torch.Tensor) or value.numel() == 0:
            return NotImplemented
        memory = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
        layout = value.shape, value.stride(), value.storage_offset()
        return _tensor, (pickle.PickleBuffer(memory.data), value.dtype, *layout)


def _tensor(memory: memoryview, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).as_strided(*layout)


def _send(link: socket.socket, value: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(head := io.BytesIO(), 5, buffer_callback=buffers.append).dump(value)
    parts = [head.getbuffer(), *(buffer.raw() for buffer in buffers)]
    link.sendall(len(parts).to_bytes(8))
    for part in parts:
        link.sendall(len(part).to_bytes(8))
        link.sendall(part)


def _receive(link: socket.socket) -> Any:
    def read(size: int) -> memoryview:
        # torch's allocator aligns it, and the bits of some kernels depend on that.
        whole = rest = torch.empty(size, dtype=torch.uint8).numpy().data
        while len(rest):
            if not (count := link.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return whole

    head, *buffers = [read(int.from_bytes(read(8))) for _ in range(int.from_bytes(read(8)))]
    return pickle.loads(head, buffers=buffers)
