"""Fits both heads of an ensemble in closed form, and then trains its network by FedAvg.

A head that starts at random sends large gradients into the pretrained layers, and spoils them (Kumar et al., 2022).
"""

from typing import cast

import torch

from feddg.methods.base import TRAIN, VALIDATE, WEIGHTS, Client, Method, Round, Server, kind_of
from feddg.methods.closed_form.fit import MOMENTS, SECTIONS, HeadFitOptions, head_from_replies, put_moments
from feddg.methods.closed_form.moments import Moments
from feddg.methods.message import Message
from feddg.models.ensemble import Ensemble
from feddg.models.inference import evaluating

_NETWORK = f"{MOMENTS}:network"
# The network's features will change, so its head is not tuned. The penalty is relative to their variance.
_PENALTY, _SCALE = 3e-3, 6.0


class HeadsThenFedAvg(Method):
    options_type = HeadFitOptions
    aggregates = True
    backbone = Ensemble

    def schedule(self, rounds: list[Round]) -> list[Round]:
        """Validate the last round alone, so that the members' shares have no say in which weights are kept."""
        earlier = [Round((TRAIN,))] * (len(rounds) - 1)
        return [Round((MOMENTS, _NETWORK), "heads", everyone=True), *earlier, Round((TRAIN, VALIDATE))]

    def send(self, server: Server, exchange: str, client: str, message: Message) -> None:
        if exchange == _NETWORK:
            message.put(WEIGHTS, server.weights)

    def answer(self, client: Client, exchange: str) -> None:
        model = cast(Ensemble, client.model)
        if exchange == MOMENTS:
            put_moments(client, model.cached_features, torch.device("cpu"))
        elif exchange == _NETWORK:
            with torch.no_grad(), evaluating(model):
                put_moments(client, lambda batch: model.network_features(batch)[:, None], client.device.where, 16)

    def finish(self, server: Server, exchange: str) -> None:
        if exchange == MOMENTS:
            head = head_from_replies(server, self.options, server.weights["probe.weight"], server.weights.get(SECTIONS))
            server.weights = server.weights | head.as_weights("probe", server.weights)
            server.chosen.update(head.chosen)
        elif exchange == _NETWORK:
            variance = max(float(Moments.from_tensors(server.sums(MOMENTS)).covariance.trace()), 1e-12)
            fixed = {"shrinks": (0,), "pulls": (0,), "penalties": (_PENALTY * variance,), "scales": (_SCALE,)}
            head = head_from_replies(server, self.options.model_copy(update=fixed | {"leave_out": False}))
            server.weights = server.weights | head.as_weights("head", server.weights)
        elif kind_of(exchange) == TRAIN:
            server.weights = server.mean
