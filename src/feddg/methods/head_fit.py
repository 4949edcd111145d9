"""Fits a class-weighted ridge head to cached features, in three exchanges whose replies are all sums."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from feddg.data.examples import Batch, Examples
from feddg.message import Message
from feddg.methods.base import Client, Method, Server
from feddg.methods.moments import Moments, class_weights, ridge_heads
from feddg.options import Options

COUNTS, MOMENTS, TRIALS = EXCHANGES = ("counts", "moments", "trials")
_VALIDATION, _LEFT_OUT = "validation", "left_out"
# With two clients, the sum less its own would show each the other's moments. With many, one is no new site.
_CLIENTS_TO_LEAVE_OUT = range(3, 33)


class HeadFitOptions(Options):
    # Each class has the same weight. By default as `select_by` has it.
    balanced: bool | None = None
    # All combinations of these four are tried. The one with the least cross-entropy wins, and among equals the first.
    shrinks: tuple[NonNegativeFloat, ...] = Field((0.0, 10.0), min_length=1)
    pulls: tuple[NonNegativeFloat, ...] = Field((0.0, 1.0), min_length=1)
    penalties: tuple[PositiveFloat, ...] = Field((1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1), min_length=1)
    # A scale changes no prediction. It turns least-squares scores into confidences.
    scales: tuple[PositiveFloat, ...] = Field((2.0, 3.0, 4.5, 7.0, 10.0, 15.0, 25.0, 40.0, 70.0), min_length=1)
    # Try them on each client left out of the fit, as well as on the validation images.
    leave_out: bool = True


class HeadFit(Method):
    """For a method whose schedule holds `EXCHANGES`."""

    options_type: ClassVar[type[Options]] = HeadFitOptions

    def features(self, client: Client, batch: Batch) -> Tensor:
        """[B, views, D]."""
        raise NotImplementedError

    def prior(self, server: Server) -> Tensor | None:
        """The head to pull towards, [classes, D]."""
        return None

    def settle(self, server: Server, weight: Tensor, bias: Tensor) -> None:
        raise NotImplementedError

    def send(self, server: Server, exchange: str, client: str, message: Message) -> None:
        if exchange in (MOMENTS, TRIALS):
            message.tensors[COUNTS] = self._counts
        if exchange == TRIALS:
            message.put("heads", {"weight": self._weights.float(), "bias": self._biases.float()})
        if exchange == TRIALS and self.options.leave_out and len(server.clients) in _CLIENTS_TO_LEAVE_OUT:
            message.put(MOMENTS, vars(self._moments) | {"prior": self._prior})

    def answer(self, client: Client, exchange: str) -> None:
        if exchange == COUNTS:
            counts = np.bincount(client.train.labels, minlength=client.classes)
            client.reply.put_terms(COUNTS, {"classes": torch.from_numpy(counts).double()})
        elif exchange == MOMENTS:
            client.reply.put_terms(MOMENTS, vars(self._own_moments(client)))
        elif exchange == TRIALS:
            weights, biases = (client.message.get("heads")[field].cpu() for field in ("weight", "bias"))
            client.reply.put_terms(_VALIDATION, self._losses(client, weights, biases, client.validation))
            if sent := client.message.get(MOMENTS):
                others = self._heads(Moments.from_tensors(sent) - self._own_moments(client), sent["prior"].cpu())
                client.reply.put_terms(_LEFT_OUT, self._losses(client, *others, client.train, client.validation))

    def finish(self, server: Server, exchange: str) -> None:
        if exchange == COUNTS:
            self._counts = server.sums(COUNTS)["classes"].round()
        elif exchange == MOMENTS:
            self._moments, prior = Moments.from_tensors(server.sums(MOMENTS)), self.prior(server)
            self._prior = torch.zeros_like(self._moments.sums) if prior is None else prior.cpu()
            self._weights, self._biases = self._heads(self._moments, self._prior)
        elif exchange == TRIALS:
            self._choose(server)

    def _choose(self, server: Server) -> None:
        """Validation alone favours what tells sites apart, and left-out clients alone a head that says little."""
        tried = {name: sums for name in (_VALIDATION, _LEFT_OUT) if (sums := server.sums(name))}
        losses = torch.stack([sums["loss"] / sums["weight"].clamp_min(1e-9) for sums in tried.values()]).cpu()
        best = shrink, pull, penalty = np.unravel_index(int(losses.amin(dim=4).sum(dim=0).argmin()), losses.shape[1:4])
        # Confidence follows the left-out clients, where there are any.
        options, scale = self.options, self.options.scales[int(losses[-1][best].argmin())]
        self.settle(server, scale * self._weights[best].float(), scale * self._biases[best].float())
        chosen = {"shrink": options.shrinks[shrink], "pull": options.pulls[pull], "penalty": options.penalties[penalty]}
        server.chosen.update(chosen, scale=scale, tried_on=list(tried))

    def _heads(self, moments: Moments, prior: Tensor) -> tuple[Tensor, Tensor]:
        return ridge_heads(moments, prior, self.options.shrinks, self.options.pulls, self.options.penalties)

    def _class_weights(self, client: Client) -> Tensor:
        return class_weights(client.message.tensors[COUNTS].cpu(), balanced=bool(self.options.balanced))

    def _own_moments(self, client: Client) -> Moments:
        return Moments.of_site(self._read(client, client.train), self._class_weights(client))

    def _losses(self, client: Client, weights: Tensor, biases: Tensor, *scored: Examples) -> dict[str, Tensor]:
        """The weighted sum of cross-entropies, [shrinks, pulls, penalties, scales], and the sum of the weights."""
        by_class = self._class_weights(client)
        losses, total = by_class.new_zeros(*weights.shape[:3], len(self.options.scales)), by_class.new_zeros(())
        for features, labels in (pair for examples in scored for pair in self._read(client, examples)):
            scores = weights.float() @ features[:, 0].T + biases.float()[..., None]
            for number, scale in enumerate(self.options.scales):
                own = (scale * scores).log_softmax(dim=3)[..., labels, torch.arange(len(labels))]
                losses[..., number] -= own.double() @ by_class[labels]
            total += by_class[labels].sum()
        return {"loss": losses, "weight": total}

    def _read(self, client: Client, examples: Examples) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in examples.in_order(torch.device("cpu"), 128):
            yield self.features(client, batch), batch.labels
