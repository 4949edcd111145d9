"""A class-weighted ridge head, pulled towards the head that the classes' names give. It equals pooled training."""

from typing import cast

from torch import Tensor

from feddg.data.examples import Batch
from feddg.methods.base import VALIDATE, Client, Round, Server
from feddg.methods.head_fit import EXCHANGES, HeadFit
from feddg.models.probe import OnEncoder


class WeightedRidge(HeadFit):
    aggregates = True
    backbone = OnEncoder
    trains = False

    def schedule(self, rounds: list[Round]) -> list[Round]:
        return [Round((*EXCHANGES, VALIDATE), "head", everyone=True)]

    def features(self, client: Client, batch: Batch) -> Tensor:
        return cast(OnEncoder, client.model).cached_features(batch)

    def prior(self, server: Server) -> Tensor:
        return server.weights["head.weight"]

    def settle(self, server: Server, weight: Tensor, bias: Tensor) -> None:
        where = self.prior(server).device
        server.weights = server.weights | {"head.weight": weight.to(where), "head.bias": bias.to(where)}


METHOD = WeightedRidge
