"""FedAvg (McMahan et al., 2017); Eq. 11 of MCSAD. BatchNorm's statistics are averaged with the weights."""

from typing import ClassVar, Literal

from feddg.message import Message
from feddg.methods.averaging import RunningMean
from feddg.methods.base import TRAIN, Method, Server
from feddg.options import Options


class FedAvgOptions(Options):
    weights: Literal["samples", "uniform"] = "samples"


class FedAvg(Method):
    options_type: ClassVar[type[Options]] = FedAvgOptions
    aggregates = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.mean = RunningMean()

    def share(self, server: Server, client: str, reply: Message) -> float:
        """A client's weight, before the weights are scaled to sum to 1."""
        return reply.meta["images"] if self.options.weights == "samples" else 1

    def receive(self, server: Server, exchange: str, client: str, reply: Message) -> None:
        if exchange == TRAIN:
            self.mean.add(reply.get("weights"), self.share(server, client, reply))

    def finish(self, server: Server, exchange: str) -> None:
        if exchange == TRAIN:
            server.weights = self.mean.take()


METHOD = FedAvg
