"""A linear head on a frozen encoder's whole-image feature, which the parts cache holds."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import normalize

from feddg.data.examples import Batch
from feddg.device import full_precision
from feddg.models.base import Backbone


class Frozen(Backbone):
    description = "a frozen encoder with a linear head"
    image_size = 0
    regions = ("image",)

    def __init__(self, options: Any, classes: int, *, parts_width: int = 0, pretrained: bool = True) -> None:
        super().__init__(options, classes)
        self.head = nn.Linear(parts_width, classes, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward_features(self, batch: Batch) -> Tensor:
        """Of unit length, [B, D, 1, 1]."""
        assert batch.parts is not None
        return normalize(batch.parts, dim=1)[:, :, None, None]

    def forward_head(self, features: Tensor) -> Tensor:
        with full_precision(features):
            return self.head(features.flatten(1))


BACKBONE = Frozen
