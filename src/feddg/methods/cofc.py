"""Collaboration of frozen classifiers: the extractor must also suit the other clients' heads."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from feddg.data.examples import Batch
from feddg.methods.base import Client, Method, Pass
from feddg.methods.heads import head_logits
from feddg.options import Options
from feddg.ranges import Range


class CoFCOptions(Options):
    weight: float = Field(1.0, ge=0)


def foreign_heads_loss(client: Client, pooled: Tensor, labels: Tensor) -> Tensor:
    """The mean cross-entropy of the heads that are not the client's own; zero if there are none."""
    foreign = [index for index, name in enumerate(client.message.meta["heads"]) if name != client.name]
    if not foreign:
        return pooled.new_zeros(())
    # To index by a list would copy it to a GPU, and wait.
    logits = head_logits(client, pooled)
    return cross_entropy(torch.cat([logits[index] for index in foreign]), labels.repeat(len(foreign)))


class CoFC(Method):
    options_type = CoFCOptions
    ranges = {"weight": Range(0.1, 3, log=True)}
    requires = ("heads",)
    federated_only = True

    def notes(self) -> list[str]:
        return ["CoFC is built from MCSAD's description, on the augmented view"]

    def penalty(self, client: Client, batch: Batch, done: Pass) -> Tensor:
        return self.options.weight * foreign_heads_loss(client, done.views[-1], batch.labels)


METHOD = CoFC
