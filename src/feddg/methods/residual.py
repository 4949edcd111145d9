"""The layers that DDAIG's and L2A-OT's generators are made of."""

from torch import Tensor, nn


def normed(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    """A convolution, and instance normalisation."""
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.GroupNorm(outputs, outputs, affine=False),
    ]


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*normed(width, width), nn.ReLU(), *normed(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)
