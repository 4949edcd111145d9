"""A 3x3 convolution that takes the fastest of three ways on a processor."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from feddg.models.winograd import tile_count, winograd

# Below this many output positions in a batch, oneDNN spends longer reordering the weights than multiplying.
_FEW_POSITIONS = 512
# Below this many tiles in a batch, transforming the weights costs more than Winograd's method saves.
MANY_TILES = 64


class Conv3x3(nn.Conv2d):
    """Bias-free, with padding 1."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        batch, _, height, width = input.shape
        step = self.stride[0]
        if input.device.type != "cpu":
            return super().forward(input)
        if batch * height * width <= _FEW_POSITIONS * step**2:
            return _unfolded(input, self.weight, step)
        # Winograd's transforms need fp32.
        if not torch.is_autocast_enabled("cpu") and step == 1 and batch * tile_count(height, width) >= MANY_TILES:
            return winograd(input, self.weight)
        return super().forward(input)


def _unfolded(features: Tensor, weight: Tensor, step: int) -> Tensor:
    """One matrix product over all patches."""
    height, width = features.shape[2:]
    padded = functional.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    shifts = [padded[:, y : y + height : step, x : x + width : step] for y in range(3) for x in range(3)]
    return functional.linear(torch.cat(shifts, dim=-1), weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)
