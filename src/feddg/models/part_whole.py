"""What CCNet and Agglomerator have in common: a tokenizer, columns, and a head on each of the top levels."""

from typing import Any

import torch
from torch import Tensor, nn

from feddg.data.examples import Batch
from feddg.models.base import Backbone
from feddg.models.columns import POSITIONS, Columns
from feddg.models.tokenizer import Tokenizer
from feddg.parts.options import GRID, IMAGE_SIZE, WIDTH

_NEGLIGIBLE = 1e-15


def level_head(classes: int) -> nn.Module:
    size = POSITIONS * WIDTH
    return nn.Sequential(
        nn.LayerNorm(WIDTH), nn.Dropout(), nn.Flatten(), nn.LayerNorm(size), nn.Dropout(), nn.Linear(size, classes)
    )


class PartWhole(Backbone):
    image_size = IMAGE_SIZE

    def __init__(self, options: Any, classes: int, heads: int) -> None:
        super().__init__(options, classes)
        self.tokenizer = Tokenizer()
        self.columns = Columns(options.attention)
        # From the top level down.
        self.heads = nn.ModuleList(level_head(classes) for _ in range(heads))

    def states(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Before the first time step and after the last, each [B, 3, 196, 256]."""
        raise NotImplementedError

    def forward_features(self, batch: Batch) -> Tensor:
        """[B, 256, 3, 14, 14]."""
        return self.states(batch)[1].permute(0, 3, 1, 2).unflatten(3, (GRID, GRID))

    def forward_head(self, features: Tensor) -> Tensor:
        """The mean of the heads' logits."""
        levels = features.flatten(3).permute(0, 2, 3, 1).unbind(dim=1)
        logits = torch.stack([head(level) for head, level in zip(self.heads, levels[::-1], strict=False)]).float()
        if self.training and logits.requires_grad:
            logits.register_hook(_without_negligible)
        return logits.mean(0)


def _without_negligible(gradient: Tensor) -> Tensor:
    """A sure image's gradient would sink to denormal numbers, with which Intel's processors are many times slower."""
    return gradient.masked_fill(gradient.abs() < _NEGLIGIBLE, 0)
