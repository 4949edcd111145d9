"""A ridge head in closed form. Each client sends its statistics once, and the solution equals the centralized one."""

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import one_hot

from feddg.message import Message
from feddg.methods.base import VALIDATE, Client, Method, Round, Server
from feddg.methods.moments import class_weights
from feddg.models.frozen import Frozen
from feddg.options import Options

COUNTS, STATISTICS = "counts", "statistics"


class RidgeOptions(Options):
    # Source validation chooses λ among these, and then a scale for the logits.
    penalties: tuple[PositiveFloat, ...] = Field((0.001, 0.01, 0.1, 1.0, 10.0), min_length=1)
    # The scale changes no prediction. It turns least-squares scores into usable confidences.
    scales: tuple[PositiveFloat, ...] = Field((4.0, 6.0, 8.0, 12.0, 16.0, 24.0), min_length=1)
    # Each class has the same weight. By default as `select_by` has it.
    balanced: bool | None = None


def solve(gram: Tensor, class_sums: Tensor, penalty: float) -> Tensor:
    """W [classes, D] that minimises ‖X Wᵀ − Y‖² + λ‖W‖², from XᵀX [D, D] and XᵀY [D, classes]."""
    return torch.linalg.solve(gram + penalty * torch.eye(len(gram)).to(gram), class_sums).T.float()


class Ridge(Method):
    options_type = RidgeOptions
    aggregates = True
    backbone = Frozen
    trains = False

    def __init__(self, options: RidgeOptions) -> None:
        super().__init__(options)
        self.sums: dict[str, Tensor] = {}
        self.scores: list[tuple[float, float]] = []

    def schedule(self, rounds: list[Round]) -> list[Round]:
        trials = len(self.options.penalties) + len(self.options.scales)
        sums = (COUNTS, STATISTICS) if self.options.balanced else (STATISTICS,)
        return [Round((*sums, *(f"{VALIDATE}:{trial}" for trial in range(trials)), VALIDATE), everyone=True)]

    def send(self, server: Server, exchange: str, client: str, message: Message) -> None:
        if exchange == STATISTICS:
            message.put(COUNTS, self.sums)

    def answer(self, client: Client, exchange: str) -> None:
        if exchange == COUNTS:
            counts = np.bincount(client.train.labels, minlength=client.classes)
            client.reply.put_terms(COUNTS, {"classes": torch.from_numpy(counts).double()})
        if exchange != STATISTICS:
            return
        counted = client.message.get(COUNTS).get("classes", torch.ones(client.classes))
        roots = class_weights(counted.cpu().round(), balanced=bool(self.options.balanced)).sqrt()
        sums: dict[str, Tensor] = {}
        for batch in client.train.in_order(client.device.where, 256):
            root = roots[batch.labels.cpu(), None]
            features = client.model.forward_features(batch).flatten(1).cpu().double() * root
            targets = one_hot(batch.labels, client.classes).cpu().double() * root
            _add(sums, {"gram": features.T @ features, "class_sums": features.T @ targets})
        client.reply.put_terms(STATISTICS, sums)

    def finish(self, server: Server, exchange: str) -> None:
        """Score the candidate just validated, and set the next: each λ, each scale at the best λ, then the best."""
        if exchange == COUNTS:
            self.sums = server.sums(COUNTS)
        if exchange in (COUNTS, VALIDATE):
            return
        if exchange == STATISTICS:
            self.sums = server.sums(STATISTICS)
        else:
            self.scores.append((-server.validation["merit"], server.validation["loss"]))
        penalties, scales = self.options.penalties, self.options.scales
        penalty = _next_or_best(penalties, self.scores[: len(penalties)])
        scale = _next_or_best(scales, self.scores[len(penalties) :])
        server.weights = {"head.weight": scale * solve(self.sums["gram"], self.sums["class_sums"], penalty)}
        server.chosen.update(penalty=penalty, scale=scale)


def _next_or_best(candidates: tuple[float, ...], scores: list[tuple[float, float]]) -> float:
    return candidates[len(scores) if len(scores) < len(candidates) else scores.index(min(scores))]


def _add(sums: dict[str, Tensor], more: dict[str, Tensor]) -> None:
    for name, tensor in more.items():
        sums[name] = sums[name] + tensor if name in sums else tensor


METHOD = Ridge
