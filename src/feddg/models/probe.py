"""A linear head on frozen encoders' features. With a text tower it starts from the classes' names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from feddg.data.examples import Batch
from feddg.device import full_precision
from feddg.encoders.options import EncoderOptions
from feddg.errors import FedDGError, suggestion
from feddg.models.base import Backbone
from feddg.options import Options


class ProbeOptions(Options):
    # False keeps the names from the encoder, and the head starts at zero.
    names: bool = True
    # By class, in place of its name.
    descriptions: dict[str, str] = {}


class OnEncoder(Backbone):
    """A backbone whose `head` at first reads the features that the cache holds."""

    description = "a head on an encoder's features"
    image_size = 0
    reads_encoder = True
    head: Any

    def __init__(self, options: Any, encoder: EncoderOptions) -> None:
        Backbone.__init__(self, options, 0)
        self.options, self.encoder = options, encoder

    def cached_features(self, batch: Batch) -> Tensor:
        """Of unit length, [B, views, D]."""
        assert batch.parts is not None
        return batch.parts

    @torch.no_grad()
    def name_classes(self, classes: Sequence[str]) -> None:
        """The first encoder's text tower sets its share of the head."""
        from feddg.encoders.text import has_text_tower, text_head

        if unknown := next((name for name in self.options.descriptions if name not in classes), None):
            raise FedDGError(f"there is a description of {unknown!r}, which is no class{suggestion(unknown, classes)}")
        if self.options.names and has_text_tower(model := self.encoder.weights[0]):
            texts = [self.options.descriptions.get(name, name.replace("_", " ")) for name in classes]
            head = text_head(model, texts) * len(self.encoder.models) ** 0.5
            self.head.weight[:, : head.shape[1]] = head


def zero_head(width: int, classes: int) -> nn.Linear:
    head = nn.Linear(width, classes)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


class Probe(OnEncoder):
    description = "frozen encoders with a linear head"
    options_type = ProbeOptions

    def __init__(self, options: Any, classes: int, *, parts_width: int, encoder: EncoderOptions, **_: Any) -> None:
        super().__init__(options, encoder)
        self.head = zero_head(parts_width, classes)

    def forward_features(self, batch: Batch) -> Tensor:
        """Of unit length, [B, D, 1, 1]."""
        return self.cached_features(batch)[:, 0, :, None, None]

    def forward_head(self, features: Tensor) -> Tensor:
        with full_precision(features):
            return self.head(features.flatten(1))


BACKBONE = Probe
