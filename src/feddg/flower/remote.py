"""The server's side of the conversation: it asks the sites, waits, asks again, and never drops one in silence."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from feddg.errors import FedDGError
from feddg.federation.checkpoint import Checkpoint
from feddg.federation.roles import Roles
from feddg.federation.runtime import MessageFor, Replies, changes_state
from feddg.flower.replies import Inspector, greeting_flaw
from feddg.flower.site import ENVELOPE, REFUSED
from feddg.flower.study import Study
from feddg.message import Message
from feddg.progress import say

# What is wrong with a site's reply, if anything.
Check = Callable[[str, Message], str | None]

_POLL_SECONDS = 0.02
_MOST_CHARACTERS = 1000
_COUNTS = "site states"


class Unavailable(Exception):
    """The site may yet come back."""


class Rejected(Exception):
    """A reply has come, and cannot be used."""


class Post(Protocol):
    def send(self, site: str, message: Message) -> str | None:
        """A ticket for the reply; None if the site is not connected."""

    def poll(self, site: str, ticket: str) -> Message | None:
        """None while the site is at work. It raises Unavailable if no reply will come, or Rejected."""


class Sites:
    def __init__(self, post: Post, study: Study, terms: dict[str, Any]) -> None:
        self.post, self.study, self.terms = post, study, terms
        self.facts: dict[str, dict[str, Any]] = {}

    def greet(self) -> None:
        """Every site must agree to the terms before anything else."""
        messages = {site: self.addressed(site, Message(), task="greet") for site in sorted(self.study.sites)}
        replies = self.ask(messages, "before the first round", lambda _, reply: greeting_flaw(reply))
        self.facts = {site: reply.meta for site, reply in replies}

    def addressed(self, site: str, message: Message, **more: Any) -> Message:
        envelope = {"site": site, "terms": self.terms, "data": self.facts.get(site, {}).get("data"), **more}
        return Message(message.tensors, message.meta | {ENVELOPE: envelope})

    def ask(self, messages: Mapping[str, Message], when: str, check: Check, quorum: int | None = None) -> Replies:
        """All work at once, and their replies come in order. Without a quorum, every one is needed."""
        spare = len(messages) - (quorum or len(messages))
        tickets = {site: self.post.send(site, message) for site, message in messages.items()}
        deadline = time.monotonic() + self.study.timeout
        for site, message in messages.items():
            try:
                reply = self._await(site, message, tickets[site], deadline, when, insist=spare <= 0)
                if REFUSED in reply.meta:
                    raise FedDGError(f"the site {site} stopped the run {when}: {_printable(reply.meta[REFUSED])}")
                if wrong := check(site, reply):
                    raise Rejected(_printable(wrong))
            except Unavailable as error:
                problem = f"the site {site} {error} {when}"
            except Rejected as error:
                problem = f"the reply of the site {site} {when} is refused: {error}"
            else:
                yield site, reply
                continue
            if (spare := spare - 1) < 0:
                raise FedDGError(f"{problem}. The same command goes on from the last whole round")
            say(f"Going on with a quorum of {quorum}: {problem}.")

    def _await(
        self, site: str, message: Message, ticket: str | None, deadline: float, when: str, insist: bool
    ) -> Message:
        """A site that is only late keeps its message: a second would make it start again, and be as late."""
        attempts, announced = self.study.attempts if insist else 1, False
        while True:
            problem = None
            try:
                if ticket is not None and (reply := self.post.poll(site, ticket)) is not None:
                    return reply
            except Unavailable as error:
                problem, ticket = str(error), None
            if not problem and ticket is None and not insist:
                problem = "is not connected"
            if not problem and time.monotonic() > deadline:
                problem = f"did not {'answer' if ticket else 'connect'} within {self.study.timeout:g} s"
            if problem:
                if (attempts := attempts - 1) == 0:
                    raise Unavailable(problem)
                say(f"The site {site} {problem} {when}. It {'gets more time' if ticket else 'will be asked again'}.")
                deadline = time.monotonic() + self.study.timeout
            if ticket is None and (ticket := self.post.send(site, message)) is None and not announced:
                say(f"Waiting for the site {site} to connect.")
                announced = True
            time.sleep(_POLL_SECONDS)


def _printable(text: object) -> str:
    """A site's words, on their way to the server's terminal."""
    return "".join(each if each.isprintable() else " " for each in str(text)[:_MOST_CHARACTERS])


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
        check = Inspector(exchange, self._roles, len(self._sites.study.labels)).flaw
        quorum = None if everyone else self._sites.study.quorum
        when = f"in round {self._round} ({exchange})"
        for site, reply in self._sites.ask(messages, when, check, quorum):
            self._counts[site] += stateful
            yield site, reply
        self._checkpoint.put(_COUNTS, Message(meta=self._counts))
