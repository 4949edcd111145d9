"""Counts a study's round trips, and spares a site from sending the same tensors for each fit."""

import hashlib
from collections.abc import Mapping

from safetensors.torch import load

from feddg.federation.runtime import Replies
from feddg.flower.remote import Check, Conversation, Post
from feddg.flower.summaries import FAMILIARITY
from feddg.methods.base import TRAIN, VALIDATE, kind_of
from feddg.methods.message import Message, tensor_bytes

# A key of the metadata. In a message: the hash of tensors that the server has. In a reply: they are those again.
HELD = "tensors held"


class Counted(Conversation):
    # How often the server has sent messages, to any number of sites at once, and waited for the replies.
    round_trips = 0

    def ask(self, messages: Mapping[str, Message], when: str, check: Check, quorum: int | None = None) -> Replies:
        self.round_trips += 1
        return super().ask(messages, when, check, quorum)


class Remembering:
    """A `Post` that keeps a site's last reply in each exchange that recurs, such as the sums of its features."""

    def __init__(self, post: Post) -> None:
        self._post = post
        # By site and exchange.
        self._held: dict[tuple[str, str], bytes] = {}
        # The exchange that each site is at, if its reply may recur.
        self._asked: dict[str, str | None] = {}

    def send(self, site: str, message: Message) -> str | None:
        # What follows from a model's trained weights differs in every fit.
        exchange = message.meta.get("exchange", TRAIN)
        self._asked[site] = None if kind_of(exchange) in (TRAIN, VALIDATE, FAMILIARITY) else exchange
        if held := self._held.get((site, exchange)):
            message = Message(message.tensors, message.meta | {HELD: _hash(held)})
        return self._post.send(site, message)

    def poll(self, site: str, ticket: str) -> Message | None:
        if (reply := self._post.poll(site, ticket)) is None or not (exchange := self._asked[site]):
            return reply
        if HELD in reply.meta and (held := self._held.get((site, exchange))):
            return Message(load(held), {key: value for key, value in reply.meta.items() if key != HELD})
        if reply.tensors:
            self._held[site, exchange] = tensor_bytes(reply.tensors)
        return reply


def without_held(reply: Message, held: object) -> Message:
    """Return the reply without its tensors, if they are those whose hash the server gave."""
    if held is None or held != _hash(tensor_bytes(reply.tensors)):
        return reply
    return Message(meta=reply.meta | {HELD: True})


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
