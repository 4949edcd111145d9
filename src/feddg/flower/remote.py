"""The server's side of the conversation: it asks the sites, waits, asks again, and never drops one in silence."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from feddg.errors import FedDGError
from feddg.federation.checkpoint import Checkpoint
from feddg.federation.roles import Roles
from feddg.federation.runtime import MessageFor, Replies, changes_state
from feddg.flower.replies import flaw
from feddg.flower.site import ENVELOPE, REFUSED
from feddg.flower.study import Study
from feddg.message import Message
from feddg.progress import say

_POLL_SECONDS = 0.25
_COUNTS = "site states"


class Unavailable(Exception):
    """The site may yet come back."""


class Post(Protocol):
    def send(self, site: str, message: Message) -> str | None:
        """A ticket for the reply; None if the site is not connected."""

    def poll(self, site: str, ticket: str) -> Message | None:
        """None while the site is at work. It raises Unavailable if no reply will come."""


class Sites:
    def __init__(self, post: Post, study: Study, terms: dict[str, Any]) -> None:
        self.post, self.study, self.terms = post, study, terms
        self.facts: dict[str, dict[str, Any]] = {}

    def greet(self) -> None:
        """Every site must agree to the terms before anything else."""
        messages = {site: self.addressed(site, Message(), task="greet") for site in sorted(self.study.sites)}
        self.facts = {site: reply.meta for site, reply in self.ask(messages, "before the first round")}

    def addressed(self, site: str, message: Message, **more: Any) -> Message:
        envelope = {"site": site, "terms": self.terms, "data": self.facts.get(site, {}).get("data"), **more}
        return Message(message.tensors, message.meta | {ENVELOPE: envelope})

    def ask(
        self,
        messages: Mapping[str, Message],
        when: str,
        quorum: int | None = None,
        check: Callable[[Message], str | None] = lambda reply: None,
    ) -> Replies:
        """All work at once, and their replies come in order. Without a quorum, every one is needed."""
        spare = len(messages) - (quorum or len(messages))
        tickets = {site: self.post.send(site, message) for site, message in messages.items()}
        deadline = time.monotonic() + self.study.timeout
        for site, message in messages.items():
            try:
                reply = self._await(site, message, tickets[site], deadline, when, insist=spare <= 0)
            except Unavailable as error:
                problem = f"the site {site} {error} {when}"
            else:
                if REFUSED in reply.meta:
                    raise FedDGError(f"the site {site} stopped the run {when}: {reply.meta[REFUSED]}")
                if (wrong := check(reply)) is None:
                    yield site, reply
                    continue
                problem = f"the reply of the site {site} {when} is refused: {wrong}"
            if (spare := spare - 1) < 0:
                raise FedDGError(f"{problem}. The same command goes on from the last whole round")
            say(f"Going on with a quorum of {quorum}: {problem}.")

    def _await(
        self, site: str, message: Message, ticket: str | None, deadline: float, when: str, insist: bool
    ) -> Message:
        attempts, announced = self.study.attempts if insist else 1, False
        while True:
            try:
                if ticket is not None and (reply := self.post.poll(site, ticket)) is not None:
                    return reply
                if ticket is None and not insist:
                    raise Unavailable("is not connected")
                if time.monotonic() > deadline:
                    raise Unavailable(f"did not {'answer' if ticket else 'connect'} within {self.study.timeout:g} s")
            except Unavailable as error:
                if (attempts := attempts - 1) == 0:
                    raise
                say(f"The site {site} {error} {when}. It will be asked again.")
                ticket, deadline = None, time.monotonic() + self.study.timeout
            if ticket is None and (ticket := self.post.send(site, message)) is None and not announced:
                say(f"Waiting for the site {site} to connect.")
                announced = True
            time.sleep(_POLL_SECONDS)


class Remote:
    """The round loop's `Runtime`. How many states each site has saved is committed with the server's checkpoint."""

    def __init__(self, sites: Sites, clients: Sequence[str], roles: Roles, checkpoint: Checkpoint, seed: int) -> None:
        self.clients = sorted(clients)
        self._sites, self._roles, self._checkpoint, self._seed = sites, roles, checkpoint, seed
        self._counts: dict[str, int] = dict.fromkeys(clients, 0) | checkpoint.get(_COUNTS).meta
        self._committed, self._round = dict(self._counts), 0

    def exchange(self, clients: Sequence[str], message_for: MessageFor, *, everyone: bool) -> Replies:
        plain = {client: message_for(client) for client in clients}
        first = plain[clients[0]]
        exchange, stateful = first.meta["exchange"], changes_state(first)
        if first.meta["round"] != self._round:
            self._committed, self._round = dict(self._counts), first.meta["round"]
        run = {"task": "exchange", "run": self._checkpoint.folder.name, "seed": self._seed}
        messages = {
            site: self._sites.addressed(
                site, message, **run, state=self._counts[site] if stateful else None, committed=self._committed[site]
            )
            for site, message in plain.items()
        }
        check = partial(flaw, exchange=exchange, roles=self._roles, classes=len(self._sites.study.labels), earlier={})
        quorum = None if everyone else self._sites.study.quorum
        when = f"in round {self._round} ({exchange})"
        for site, reply in self._sites.ask(messages, when, quorum, check):
            self._counts[site] += stateful
            yield site, reply
        self._checkpoint.put(_COUNTS, Message(meta=self._counts))
