"""What the round loop and the methods may ask of a backbone."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from feddg.data.examples import Batch
from feddg.device import full_precision, upload
from feddg.options import Options
from feddg.plugins import load_plugin

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]


class Backbone(nn.Module):
    """A classifier in two halves."""

    description: ClassVar[str] = "a backbone"
    options_type: ClassVar[type[Options]] = Options
    # Set where the architecture fixes it. 0 means that it reads no pixels.
    image_size: ClassVar[int | None] = None
    # The values of `parts.regions` that it reads; none if it needs no parts cache.
    regions: ClassVar[tuple[str, ...]] = ()
    # Whether a CUDA graph can hold its passes: pixels alone go in, and nothing goes to or from the host.
    replayable: ClassVar[bool] = False

    def __init__(self, options: Any, classes: int, *, parts_width: int = 0, pretrained: bool = True) -> None:
        super().__init__()

    @classmethod
    def weights(cls, options: Any) -> list[str]:
        """The pretrained models that it starts from."""
        return []

    @classmethod
    def notes(cls, options: Any) -> list[str]:
        """What a reader of its numbers must be told."""
        return []

    def forward_features(self, batch: Batch) -> Tensor:
        """The last feature map, [B, C, H, W], or [B, C, levels, H, W]."""
        raise NotImplementedError

    def forward_head(self, features: Tensor) -> Tensor:
        """Logits, [B, classes]."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        return self.forward_head(self.forward_features(batch)).float()


class AveragePool(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.mean(dim=(2, 3))


class BlockBackbone(Backbone):
    """A CNN of four blocks, average pooling and one linear head, as the style methods need."""

    description = "a CNN of four blocks"
    BLOCKS = 4
    head: nn.Module
    # The channels after each block.
    widths: tuple[int, ...]
    # Set during training. It may change the features after `conv`, after `stem` and after blocks 1 to 4.
    restyle: Callable[[int | str, Tensor], Tensor] | None = None

    def __init__(self, options: Any, classes: int, *, parts_width: int = 0, pretrained: bool = True) -> None:
        super().__init__(options, classes)
        self.pooling: nn.Module = AveragePool()

    def block(self, number: int, features: Tensor) -> Tensor:
        """Block 1 takes images in [0, 1], and includes the stem."""
        raise NotImplementedError

    def run_blocks(self, features: Tensor, *, after: int = 0, until: int = BLOCKS) -> Tensor:
        for number in range(after + 1, until + 1):
            features = self.styled(number, self.block(number, features))
        return features

    def styled(self, site: int | str, features: Tensor) -> Tensor:
        return features if self.restyle is None else self.restyle(site, features)

    def pool(self, features: Tensor) -> Tensor:
        """float32 [B, C]."""
        with full_precision(features):
            return self.pooling(features.float())

    def classify(self, pooled: Tensor) -> Tensor:
        with full_precision(pooled):
            return self.head(pooled)

    def forward_features(self, batch: Batch) -> Tensor:
        return self.run_blocks(batch.images)

    def forward_head(self, features: Tensor) -> Tensor:
        return self.classify(self.pool(features))


def imagenet_normalised(images: Tensor) -> Tensor:
    # Not by torchvision, whose import would double the start of every process that needs it for nothing else.
    mean, deviation = _imagenet_style(images.device, images.dtype)
    return (images - mean) / deviation


@cache
@torch.inference_mode(False)
def _imagenet_style(where: torch.device, dtype: torch.dtype) -> Tensor:
    """Uploaded once, so that a step holds no copy from the host."""
    return upload([IMAGENET_MEAN, IMAGENET_STD], where, dtype).view(2, 3, 1, 1)


def backbone_type(name: str) -> type[Backbone]:
    return load_plugin("feddg.models", "BACKBONE", name, Backbone)
