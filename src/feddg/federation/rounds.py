"""The one round loop. It names no method, holds no image, and selects on source validation."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from feddg.federation.checkpoint import Checkpoint
from feddg.federation.options import Training
from feddg.federation.runtime import Runtime
from feddg.message import Message
from feddg.methods.base import TRAIN, VALIDATE, Method, Round
from feddg.progress import progress
from feddg.seeds import generator

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Trained:
    selected: Weights
    last: Weights
    selected_round: int
    # For each round: its losses, source validation, bytes each way by exchange, and seconds.
    curve: list[dict[str, Any]]


def train_rounds(
    initial: Weights,
    methods: Sequence[Method],
    runtime: Runtime,
    training: Training,
    checkpoint: Checkpoint,
    seed: int,
    label: str = "train",
    observer: Callable[[Weights], float] | None = None,
) -> Trained:
    """Go on from `checkpoint`. What `observer` makes of each round's weights is recorded, and never read."""
    schedule = [Round()] * training.rounds
    for method in methods:
        schedule = method.schedule(schedule)
    server = LoopServer(methods, runtime, checkpoint, seed)
    server.weights = checkpoint.get("weights").tensors or initial
    curve: list[dict[str, Any]] = checkpoint.progress.get("curve", [])
    with progress(None, label, total=len(schedule), initial=len(curve), unit="round") as bar:
        while len(curve) < len(schedule):
            point = server.run_round(schedule, len(curve), training.clients.share)
            curve.append(point)
            if "source_val" in point:
                bar.set_postfix(source_val=f"{point['source_val']:.1f}", refresh=False)
                if observer:
                    point["held_out"] = observer(server.weights)
            if select_round(curve) == point["round"]:
                checkpoint.put("selected", Message(server.weights))
            checkpoint.put("weights", Message(server.weights))
            checkpoint.put("server", server.state)
            checkpoint.commit({"curve": curve})
            bar.update()
    return Trained(checkpoint.get("selected").tensors, server.weights, select_round(curve), curve)


def select_round(curve: Sequence[dict[str, Any]]) -> int:
    """The highest source-validation accuracy; among equals the lowest loss, then the earliest. 0 if none has any."""
    scored = [point for point in curve if "source_val" in point]
    return min(scored, key=lambda point: (-point["source_val"], point["source_loss"]))["round"] if scored else 0


class LoopServer:
    """The `Server` that methods see."""

    weights: Weights
    participants: list[str]
    round: int
    phase: str
    phase_round: int
    phase_rounds: int

    def __init__(self, methods: Sequence[Method], runtime: Runtime, checkpoint: Checkpoint, seed: int) -> None:
        self._methods, self._runtime, self._checkpoint, self._seed = methods, runtime, checkpoint, seed
        self.clients = runtime.clients
        self.state = checkpoint.get("server")
        self.validation: dict[str, float] = {}
        self.chosen: dict[str, Any] = {}

    def random(self, purpose: str) -> np.random.Generator:
        return generator(self._seed, "server", self.round, purpose)

    def keep(self, name: str, message: Message) -> None:
        self._checkpoint.put(f"kept {name}", message)

    def recall(self, name: str) -> Message:
        return self._checkpoint.get(f"kept {name}")

    def run_round(self, schedule: Sequence[Round], index: int, share: float) -> dict[str, Any]:
        started, current = time.monotonic(), schedule[index]
        in_phase = [other.phase == current.phase for other in schedule]
        self.round, self.phase = index + 1, current.phase
        self.phase_round, self.phase_rounds = sum(in_phase[: index + 1]), sum(in_phase)
        count = len(self.clients) if current.everyone else max(1, round(share * len(self.clients)))
        self.participants = [
            self.clients[i] for i in sorted(self.random("clients").permutation(len(self.clients))[:count])
        ]
        point: dict[str, Any] = {"round": self.round, "phase": self.phase, "down": Counter(), "up": Counter()}
        for exchange in current.exchanges:
            self._exchange(exchange, current, point)
        if current.exchanges[-1] == VALIDATE:
            point.update(source_val=self.validation["accuracy"], source_loss=self.validation["loss"])
        if self.chosen:
            point["chosen"], self.chosen = self.chosen, {}
        return point | {"seconds": round(time.monotonic() - started, 2)}

    def _exchange(self, exchange: str, current: Round, point: dict[str, Any]) -> None:
        kind = exchange.partition(":")[0]

        def message_for(client: str) -> Message:
            where = {"round": self.round, "phase": self.phase, "phase_round": self.phase_round}
            message = Message(meta={"exchange": exchange, **where, "phase_rounds": self.phase_rounds})
            if current.effort > 1:
                message.meta["effort"] = current.effort
            if kind in (TRAIN, VALIDATE):
                message.put("weights", self.weights)
            for method in self._methods:
                method.send(self, exchange, client, message)
            point["down"][kind] += message.size()
            return message

        answered = {}
        # Every client validates, so that all rounds are scored on the same images.
        asked = self.clients if kind == VALIDATE else self.participants
        for client, reply in self._runtime.exchange(asked, message_for, everyone=current.everyone):
            point["up"][kind] += reply.size()
            answered[client] = reply.meta
            for method in self._methods:
                method.receive(self, exchange, client, reply)
        if missing := [client for client in asked if client not in answered]:
            point.setdefault("missing", {})[exchange] = missing
            self.participants = [client for client in self.participants if client not in missing]
        answers = list(answered.values())
        if kind == TRAIN:
            losses, steps = ([answer[key] for answer in answers] for key in ("loss", "steps"))
            point.update(loss=float(np.average(losses, weights=steps)), steps=sum(steps))
            point["first_losses"] = answers[0]["first_losses"]
        elif kind == VALIDATE:
            images, correct, loss = (sum(answer[key] for answer in answers) for key in ("images", "correct", "loss"))
            self.validation = {"accuracy": 100 * correct / images, "loss": loss / images}
        for method in self._methods:
            method.finish(self, exchange)
