"""Fits a class-weighted ridge head to cached features, in three exchanges whose replies are all sums."""

from collections.abc import Iterator
from typing import ClassVar, Literal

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
    # What they are tried on: each client in turn, left out of the fit; or the clients' validation images.
    tried_on: Literal["left_out", "validation"] = "left_out"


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
        if exchange == TRIALS and self._leaves_out(server):
            message.put(MOMENTS, vars(self._moments) | {"prior": self._prior})
        elif exchange == TRIALS:
            message.put("heads", {"weight": self._weights.float(), "bias": self._biases.float()})

    def answer(self, client: Client, exchange: str) -> None:
        if exchange == COUNTS:
            counts = np.bincount(client.train.labels, minlength=client.classes)
            client.reply.put_terms(COUNTS, {"classes": torch.from_numpy(counts).double()})
        elif exchange == MOMENTS:
            client.reply.put_terms(MOMENTS, vars(self._own_moments(client)))
        elif exchange == TRIALS and (sent := client.message.get(MOMENTS)):
            heads = self._heads(Moments.from_tensors(sent) - self._own_moments(client), sent["prior"].cpu())
            client.reply.put_terms(TRIALS, {"loss": self._losses(client, *heads, client.train, client.validation)})
        elif exchange == TRIALS:
            weights, biases = (client.message.get("heads")[field].cpu() for field in ("weight", "bias"))
            client.reply.put_terms(TRIALS, {"loss": self._losses(client, weights, biases, client.validation)})

    def finish(self, server: Server, exchange: str) -> None:
        if exchange == COUNTS:
            self._counts = server.sums(COUNTS)["classes"].round()
        elif exchange == MOMENTS:
            self._moments, prior = Moments.from_tensors(server.sums(MOMENTS)), self.prior(server)
            self._prior = torch.zeros_like(self._moments.sums) if prior is None else prior.cpu()
            self._weights, self._biases = self._heads(self._moments, self._prior)
        elif exchange == TRIALS:
            losses, options = server.sums(TRIALS)["loss"].cpu(), self.options
            best = shrink, pull, penalty, scale = np.unravel_index(int(losses.argmin()), losses.shape)
            weight, bias = (options.scales[scale] * each[best[:3]].float() for each in (self._weights, self._biases))
            self.settle(server, weight, bias)
            server.chosen.update(
                shrink=options.shrinks[shrink],
                pull=options.pulls[pull],
                penalty=options.penalties[penalty],
                scale=options.scales[scale],
                tried_on="left_out" if self._leaves_out(server) else "validation",
            )

    def _leaves_out(self, server: Server) -> bool:
        return self.options.tried_on == "left_out" and len(server.clients) in _CLIENTS_TO_LEAVE_OUT

    def _heads(self, moments: Moments, prior: Tensor) -> tuple[Tensor, Tensor]:
        return ridge_heads(moments, prior, self.options.shrinks, self.options.pulls, self.options.penalties)

    def _class_weights(self, client: Client) -> Tensor:
        return class_weights(client.message.tensors[COUNTS].cpu(), balanced=bool(self.options.balanced))

    def _own_moments(self, client: Client) -> Moments:
        return Moments.of_site(self._read(client, client.train), self._class_weights(client))

    def _losses(self, client: Client, weights: Tensor, biases: Tensor, *scored: Examples) -> Tensor:
        """The weighted sum of cross-entropies, [shrinks, pulls, penalties, scales]."""
        losses, by_class = torch.zeros(*weights.shape[:3], len(self.options.scales)), self._class_weights(client)
        for features, labels in (pair for examples in scored for pair in self._read(client, examples)):
            scores = weights.float() @ features[:, 0].T + biases.float()[..., None]
            for number, scale in enumerate(self.options.scales):
                own = (scale * scores).log_softmax(dim=3)[..., labels, torch.arange(len(labels))]
                losses[..., number] -= own @ by_class[labels].float()
        return losses.double()

    def _read(self, client: Client, examples: Examples) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in examples.in_order(torch.device("cpu"), 128):
            yield self.features(client, batch), batch.labels
