"""ResNet-18 behind a step that gives each colour of each image the same mean and spread, whatever its lamp."""

from typing import Any

from torch import Tensor

from feddg.models.resnet18 import ResNet18

# Those of ImageNet. The floor keeps a flat image from becoming noise.
_MEAN, _SPREAD, _FLOOR = 0.45, 0.225, 0.01


def levelled(images: Tensor) -> Tensor:
    mean, spread = images.mean(dim=(2, 3), keepdim=True), images.std(dim=(2, 3), keepdim=True)
    return (images - mean) / (spread + _FLOOR) * _SPREAD + _MEAN


class LevelledResNet18(ResNet18):
    @classmethod
    def timm_model(cls, options: Any) -> str | None:
        return None

    def block(self, number: int, features: Tensor) -> Tensor:
        return super().block(number, levelled(features) if number == 1 else features)


BACKBONE = LevelledResNet18
