"""Fits a class-weighted ridge head to cached features, from one exchange of sums.

The server tries all candidates on those sums, and sends a site nothing but the head that it chose. From several
heads of one fit, or from the classes' counts, a site could take its own terms away and be left with the others'.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import add
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from feddg.core.arrays import left_out_together
from feddg.core.schema import Options
from feddg.data.batches import Batch
from feddg.methods.base import Client, Method, Server
from feddg.methods.closed_form.loss import normal_draws, summed_loss
from feddg.methods.closed_form.moments import Heads, Moments, class_weights, ridge_heads

MOMENTS = "moments"
EXCHANGES = (MOMENTS,)
# Among the weights of a head on features from several depths: the width of each.
SECTIONS = "sections"
# A fit to one client does not show how clients differ.
_LEAST_CLIENTS_TO_LEAVE_OUT = 3


class HeadFitOptions(Options):
    # Give each class the same weight. By default this follows `select_by`.
    balanced: bool | None = None
    # The candidate strengths of the penalty on the directions in which sites differ.
    shrinks: tuple[NonNegativeFloat, ...] = Field((0.0, 10.0), min_length=1)
    # The candidate strengths of the pull towards the head that the classes' names give.
    pulls: tuple[NonNegativeFloat, ...] = Field((0.0, 1.0), min_length=1)
    # The candidate values of the ridge penalty λ.
    penalties: tuple[PositiveFloat, ...] = Field((1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1), min_length=1)
    # The candidate factors that turn least-squares scores into confidences. They change no prediction.
    scales: tuple[PositiveFloat, ...] = Field((2.0, 3.0, 4.5, 7.0, 10.0, 15.0, 25.0, 40.0, 70.0), min_length=1)
    # Judge the candidates on each client left out of the fit, as well as on each image left out.
    leave_out: bool = True


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor
    # The candidate values that gave it.
    chosen: dict[str, object]

    def as_weights(self, layer: str, old: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors of this linear layer, on the device of the `old` ones."""
        where = old[f"{layer}.weight"].device
        return {f"{layer}.weight": self.weight.to(where), f"{layer}.bias": self.bias.to(where)}


class HeadFit(Method):
    """The base of a method whose schedule holds `EXCHANGES`."""

    options_type: ClassVar[type[Options]] = HeadFitOptions

    def features(self, client: Client, batch: Batch) -> Tensor:
        """Return the features that the head reads, [B, views, D]."""
        raise NotImplementedError

    def prior(self, server: Server) -> Tensor | None:
        """Return the head to pull towards, [classes, D]."""
        return None

    def settle(self, server: Server, weight: Tensor, bias: Tensor) -> None:
        raise NotImplementedError

    def answer(self, client: Client, exchange: str) -> None:
        if exchange == MOMENTS:
            put_moments(client, partial(self.features, client), torch.device("cpu"))

    def finish(self, server: Server, exchange: str) -> None:
        if exchange == MOMENTS:
            head = head_from_replies(server, self.options, self.prior(server), server.weights.get(SECTIONS))
            self.settle(server, head.weight, head.bias)
            server.chosen.update(head.chosen)


def put_moments(client: Client, features: Callable[[Batch], Tensor], where: torch.device, at_once: int = 128) -> None:
    """Reply with the moments of the training images' features, [B, views, D]."""
    labelled = ((features(batch).cpu(), batch.labels.cpu()) for batch in client.train.in_order(where, at_once))
    client.reply.put_terms(MOMENTS, vars(Moments.of_site(labelled, torch.ones(client.classes, dtype=torch.float64))))


def head_from_replies(
    server: Server, options: HeadFitOptions, prior: Tensor | None = None, sections: Tensor | None = None
) -> Head:
    clients = [Moments.from_tensors(terms) for terms in server.terms(MOMENTS).values()]
    total = Moments.from_tensors(server.sums(MOMENTS))
    return best_head(options, total, clients, prior, sections, server.random("head losses"))


def best_head(
    options: HeadFitOptions,
    total: Moments,
    clients: Sequence[Moments],
    prior: Tensor | None,
    sections: Tensor | None,
    random: np.random.Generator,
) -> Head:
    """Return the candidate with the least estimated loss. `clients` is empty where only their `total` is known."""
    gains = _even_gains(total, sections)
    total, prior = total.scaled(gains), torch.zeros_like(total.sums) if prior is None else prior.cpu() / gains

    def weights_of(moments: Moments) -> Tensor:
        return class_weights(moments.mass.round(), balanced=bool(options.balanced))

    def heads_of(moments: Moments) -> Heads:
        weighted = moments.reweighted(weights_of(moments))
        return ridge_heads(weighted, prior, options.shrinks, options.pulls, options.penalties)

    heads, draws = heads_of(total), normal_draws(len(total.mass), random)
    loss = partial(summed_loss, by_class=weights_of(total), scales=options.scales, draws=draws)
    # Left-out images alone favour what tells sites apart, and left-out clients alone a head that says little.
    losses = {"left_out_images": loss(heads, total, fitted=True)}
    if options.leave_out and len(clients) >= _LEAST_CLIENTS_TO_LEAVE_OUT:
        groups = (reduce(add, group).scaled(gains) for group in left_out_together(clients))
        each = [loss(heads_of(total - own), own, fitted=False) for own in groups]
        losses["left_out_clients"] = torch.stack(each).sum(dim=0)
    tried = torch.stack(list(losses.values()))
    best = shrink, pull, penalty = np.unravel_index(int(tried.amin(dim=4).sum(dim=0).argmin()), tried.shape[1:4])
    # Confidence follows the left-out clients, where there are any.
    scale = options.scales[int(tried[-1][best].argmin())]
    chosen = {"shrink": options.shrinks[shrink], "pull": options.pulls[pull], "penalty": options.penalties[penalty]}
    weight, bias = scale * (heads.weights[best] * gains).float(), scale * heads.biases[best].float()
    return Head(weight, bias, {**chosen, "scale": scale, "tried_on": list(losses)})


def _even_gains(total: Moments, sections: Tensor | None) -> Tensor:
    """Return a factor for each feature that gives all sections the variance of the first."""
    if sections is None:
        return torch.ones_like(total.mean)
    variances = torch.stack([each.sum() for each in total.covariance.diagonal().split(sections.tolist())])
    return (variances[0].clamp_min(1e-12) / variances.clamp_min(1e-12)).sqrt().repeat_interleave(sections.cpu())
