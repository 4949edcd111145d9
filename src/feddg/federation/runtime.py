"""Carries messages to clients that live in this process."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from feddg.federation.checkpoint import Checkpoint
from feddg.federation.client import Site, respond
from feddg.message import Message
from feddg.methods.base import VALIDATE

MessageFor = Callable[[str], Message]
Replies = Iterator[tuple[str, Message]]


def changes_state(message: Message) -> bool:
    return message.meta["exchange"].partition(":")[0] != VALIDATE


class Runtime(Protocol):
    """All that the round loop knows of its clients."""

    clients: list[str]

    def exchange(self, clients: Sequence[str], message_for: MessageFor, *, everyone: bool) -> Replies:
        """Each client's reply, in the order given. Unless it needs `everyone`, a runtime may leave some out."""


class InProcess:
    """Clients take turns, with their state on disk between them, so memory does not grow with their number."""

    def __init__(self, sites: Sequence[Site], checkpoint: Checkpoint) -> None:
        self._sites = {site.name: site for site in sites}
        self._checkpoint = checkpoint
        self.clients = sorted(self._sites)

    def exchange(self, clients: Sequence[str], message_for: MessageFor, *, everyone: bool) -> Replies:
        for client in clients:
            message = message_for(client)
            stateless = not changes_state(message)
            state = Message() if stateless else self._checkpoint.get(f"client {client}")
            state, reply = respond(self._sites[client], state, message)
            if not stateless:
                self._checkpoint.put(f"client {client}", state)
            yield client, reply
