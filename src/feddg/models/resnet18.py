"""ResNet-18 with ImageNet weights, MCSAD's backbone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d
from torchvision.models import resnet18

from feddg.models.base import BlockBackbone, normalised
from feddg.models.winograd import Conv3x3
from feddg.pretrained.convert import RESNET18, resnet18_weights
from feddg.pretrained.hub import load_strictly

# ImageNet's mean and spread. The floor keeps a flat image from becoming noise.
_MEAN, _SPREAD, _FLOOR = 0.45, 0.225, 0.01
# The size, stride and padding of the stem's max-pooling.
_POOLING = 3, 2, 1


class _LeanMaxPool(nn.Module):
    """The stem's max-pooling. torch's own keeps its input, the network's largest map, only to know its shape."""

    def forward(self, features: Tensor) -> Tensor:
        is_lean = features.requires_grad and features.is_cpu
        return _MaxPool.apply(features) if is_lean else max_pool2d(features, *_POOLING)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        pooled, places = max_pool2d(features, *_POOLING, return_indices=True)
        ctx.save_for_backward(places.int())
        ctx.layout = features.shape, features.stride()
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (places,) = ctx.saved_tensors
        by_features = gradient.new_empty_strided(*ctx.layout).zero_()
        # With the channels last, so that both maps are read in the order in which they lie.
        flat, places, gradient = (each.flatten(2).mT for each in (by_features, places.long(), gradient))
        flat.scatter_add_(1, places, gradient)
        return by_features


class ResNet18(BlockBackbone):
    widths = (64, 128, 256, 512)
    traits = ("grid", "batch_norm")
    replayable = True

    def __init__(self, options: Any, classes: int, *, parts_width: int = 0, pretrained: bool = True) -> None:
        super().__init__(options, classes)
        # Every weight is replaced, here or from a bundle, so none is initialised.
        with torch.device("meta"):
            self.body = resnet18()
            del self.body.fc
            self.body.maxpool = _LeanMaxPool()
            for block in [*self.body.layer1, *self.body.layer2, *self.body.layer3, *self.body.layer4]:
                block.conv1 = Conv3x3(block.conv1.in_channels, block.conv1.out_channels, block.stride)
                block.conv2 = Conv3x3(block.conv2.in_channels, block.conv2.out_channels)
        self.body.to_empty(device="cpu")
        if pretrained:
            load_strictly(self.body, resnet18_weights(), RESNET18)
        self.head = nn.Linear(self.widths[-1], classes)

    @classmethod
    def weights(cls, options: Any) -> list[str]:
        return [RESNET18]

    @classmethod
    def timm_model(cls, options: Any) -> str | None:
        return "resnet18.tv_in1k"

    def block(self, number: int, features: Tensor) -> Tensor:
        if number == 1:
            features = self.styled("conv", self.body.conv1(normalised(features)))
            # ReLU commutes with max-pooling, and has a quarter of the work after it.
            features = self.styled("stem", self.body.maxpool(self.body.bn1(features)).relu())
        return self.body.get_submodule(f"layer{number}")(features)


class ShortResNet18(ResNet18):
    """ResNet-18 without its last stage, which has three quarters of its weights and sees little of a small image."""

    widths = (64, 128, 256, 256)

    def __init__(self, options: Any, classes: int, *, parts_width: int = 0, pretrained: bool = True) -> None:
        super().__init__(options, classes, pretrained=pretrained)
        self.body.layer4 = nn.Identity()

    @classmethod
    def timm_model(cls, options: Any) -> str | None:
        return None


def levelled(images: Tensor) -> Tensor:
    mean, spread = images.mean(dim=(2, 3), keepdim=True), images.std(dim=(2, 3), keepdim=True)
    return (images - mean) / (spread + _FLOOR) * _SPREAD + _MEAN


class LevelledResNet18(ResNet18):
    """ResNet-18 on images whose colours have each been given the same mean and spread, whatever the lighting."""

    @classmethod
    def timm_model(cls, options: Any) -> str | None:
        return None

    def block(self, number: int, features: Tensor) -> Tensor:
        return super().block(number, levelled(features) if number == 1 else features)
