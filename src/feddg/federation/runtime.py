"""Carries messages to clients that live on this machine."""

from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from typing import Protocol

from feddg.federation.checkpoint import Checkpoint
from feddg.federation.client import ClientSetup, respond
from feddg.forks import Forks
from feddg.message import Message
from feddg.methods.base import VALIDATE, kind_of

MessageFor = Callable[[str], Message]
Replies = Iterator[tuple[str, Message]]


def changes_state(message: Message) -> bool:
    return kind_of(message.meta["exchange"]) != VALIDATE


class Runtime(Protocol):
    """All that the round loop knows of its clients."""

    clients: list[str]

    def exchange(self, clients: Sequence[str], message_for: MessageFor, *, everyone: bool) -> Replies:
        """Each client's reply, in the order given. Unless it needs `everyone`, a runtime may leave some out."""


class Local:
    """Clients take turns in `processes`, with their state on disk between turns, so memory does not grow with them."""

    def __init__(self, setups: Sequence[ClientSetup], checkpoint: Checkpoint, processes: int = 1) -> None:
        self._setups = {setup.name: setup for setup in setups}
        self._checkpoint = checkpoint
        self._forks = Forks(processes, self._turn) if processes > 1 else None
        self.clients = sorted(self._setups)

    def __enter__(self) -> "Local":
        return self

    def __exit__(self, *_: object) -> None:
        if self._forks:
            self._forks.__exit__()

    def exchange(self, clients: Sequence[str], message_for: MessageFor, *, everyone: bool) -> Replies:
        checkpoint, names = self._checkpoint, {client: f"client {client}" for client in clients}
        turns = (
            (client, message_for(client), checkpoint.file_of(name), checkpoint.next_file_of(name))
            for client, name in names.items()
        )
        outcomes = self._forks.results(turns) if self._forks else starmap(self._turn, turns)
        for client, (state, reply) in zip(clients, outcomes, strict=True):
            checkpoint.adopt(names[client], state)
            yield client, reply

    def _turn(self, client: str, message: Message, before: str | None, after: str) -> tuple[str | None, Message]:
        """From the file of the client's state, to the file of its next and its reply."""
        if not changes_state(message):
            return before, respond(self._setups[client], Message(), message)[1]
        state, reply = respond(self._setups[client], self._checkpoint.read(before), message)
        return self._checkpoint.write(after, state), reply
