"""Scaffold (Karimireddy et al., 2020): each step uses g − cᵢ + c, which cancels a client's drift."""

from typing import Literal

import torch
from torch import Tensor

from feddg.message import Message
from feddg.methods.averaging import RunningMean
from feddg.methods.base import TRAIN, Client, Server
from feddg.methods.fedavg import FedAvg, FedAvgOptions


class ScaffoldOptions(FedAvgOptions):
    # FedPartWhole's code leaves 1/lr out of cᵢ, so that its correction is almost zero.
    reading: Literal["paper", "released"] = "paper"


class Scaffold(FedAvg):
    """cᵢ is the round's mean raw gradient. For plain SGD that is the paper's formula, and it holds for Lion too."""

    options_type = ScaffoldOptions
    gradient_sums: dict[str, Tensor]
    corrections: dict[str, Tensor]

    def __init__(self, options: ScaffoldOptions) -> None:
        super().__init__(options)
        self.change = RunningMean()
        self.shares: dict[str, float] = {}

    def notes(self) -> list[str]:
        return ["Scaffold without its factor 1/lr, as released"] if self.options.reading == "released" else []

    def send(self, server: Server, exchange: str, client: str, message: Message) -> None:
        if exchange == TRAIN:
            message.put("variate", server.state.get("variate"))

    def receive(self, server: Server, exchange: str, client: str, reply: Message) -> None:
        super().receive(server, exchange, client, reply)
        if exchange == TRAIN:
            self.shares[client] = self.share(server, client, reply)
            self.change.add(reply.get("variate change"), self.shares[client])

    def finish(self, server: Server, exchange: str) -> None:
        """c is the weighted mean of the latest cᵢ of every client that has trained so far."""
        super().finish(server, exchange)
        if exchange == TRAIN:
            earlier = server.state.meta.get("variate shares", {})
            server.state.meta["variate shares"] = everyone = earlier | self.shares
            before, now, total = (sum(shares.values()) for shares in (earlier, self.shares, everyone))
            old, changes = server.state.get("variate"), self.change.take()
            server.state.put(
                "variate", {name: (before * old.get(name, 0) + now * changes[name]) / total for name in changes}
            )
            self.shares = {}

    def begin(self, client: Client) -> None:
        shared, own = client.message.get("variate"), client.state.get("variate")
        self.gradient_sums = {name: torch.zeros_like(value) for name, value in client.model.named_parameters()}
        self.corrections = {
            name: zero + shared.get(name, 0) - own.get(name, 0) for name, zero in self.gradient_sums.items()
        }

    def gradients(self, client: Client) -> None:
        for name, parameter in client.model.named_parameters():
            if parameter.grad is not None:
                self.gradient_sums[name] += parameter.grad
                parameter.grad += self.corrections[name]

    @torch.no_grad()
    def end(self, client: Client) -> None:
        if self.options.reading == "paper":
            new = {name: total / client.steps for name, total in self.gradient_sums.items()}
        else:
            start, parameters = client.message.get("weights"), client.model.named_parameters()
            new = {name: (start[name] - value) / client.steps - self.corrections[name] for name, value in parameters}
        old = client.state.get("variate")
        client.reply.put("variate change", {name: value - old.get(name, 0) for name, value in new.items()})
        client.state.put("variate", new)


METHOD = Scaffold
