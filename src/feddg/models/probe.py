"""Linear heads on cached features: `probe`, which can start from the classes' names, and the simpler `frozen`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from feddg.compute.device import full_precision
from feddg.core.schema import Options
from feddg.data.batches import Batch
from feddg.errors import FedDGError, suggestion
from feddg.models.base import Backbone
from feddg.pretrained.options import WIDTH, EncoderOptions


class ProbeOptions(Options):
    # Start the head from the classes' names, if the first encoder has a text tower. Otherwise it starts at zero.
    names: bool = True
    # By class, a text to use in place of its name, as in `{mel: melanoma}`.
    descriptions: dict[str, str] = {}


class OnCache(Backbone):
    """A backbone that reads no pixels, and whose linear `head` takes the features that the cache holds."""

    image_size = 0
    head: Any

    def cached_features(self, batch: Batch) -> Tensor:
        """Return features of unit length, [B, views, D]."""
        assert batch.parts is not None
        return batch.parts

    def forward_features(self, batch: Batch) -> Tensor:
        return self.cached_features(batch)[:, 0, :, None, None]

    def forward_head(self, features: Tensor) -> Tensor:
        with full_precision(features):
            return self.head(features.flatten(1))


class Frozen(OnCache):
    description = "a frozen encoder with a linear head"
    regions = ("image",)

    def __init__(self, options: Any, classes: int, *, parts_width: int = 0, pretrained: bool = True) -> None:
        super().__init__(options, classes)
        self.head = zero_head(parts_width, classes, bias=False)

    def cached_features(self, batch: Batch) -> Tensor:
        return normalize(super().cached_features(batch), dim=1)[:, None]


class OnEncoder(OnCache):
    description = "a head on an encoder's features"
    reads_encoder = True
    # The name of the linear layer that reads the encoder's features.
    encoder_head = "head"

    def __init__(self, options: Any, encoder: EncoderOptions) -> None:
        Backbone.__init__(self, options, 0)
        self.options, self.encoder = options, encoder

    def add_encoder_head(self, width: int, classes: int) -> None:
        self.add_module(self.encoder_head, zero_head(width, classes))
        if inner := len(self.encoder.models) * len(self.encoder.depths):
            # The widths of the last layers' features and of each inner one. The head's fit weighs them alike.
            self.sections = nn.Buffer(torch.tensor([width - inner * WIDTH, *[WIDTH] * inner]))

    @torch.no_grad()
    def name_classes(self, classes: Sequence[str]) -> None:
        """Set the first encoder's share of the head from its text tower, if it has one."""
        from feddg.pretrained.text import has_text_tower, text_head

        if unknown := next((name for name in self.options.descriptions if name not in classes), None):
            raise FedDGError(f"there is a description of {unknown!r}, which is no class{suggestion(unknown, classes)}")
        if self.options.names and has_text_tower(model := self.encoder.weights[0]):
            texts = [self.options.descriptions.get(name, name.replace("_", " ")) for name in classes]
            head = text_head(model, texts) * (len(self.encoder.models) * (1 + len(self.encoder.depths))) ** 0.5
            self.get_parameter(f"{self.encoder_head}.weight")[:, : head.shape[1]] = head


def zero_head(width: int, classes: int, *, bias: bool = True) -> nn.Linear:
    head = nn.Linear(width, classes, bias)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


class Probe(OnEncoder):
    description = "frozen encoders with a linear head"
    options_type = ProbeOptions

    def __init__(self, options: Any, classes: int, *, parts_width: int, encoder: EncoderOptions, **_: Any) -> None:
        super().__init__(options, encoder)
        self.add_encoder_head(parts_width, classes)
