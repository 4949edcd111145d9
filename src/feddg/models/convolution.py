"""A 3x3 convolution that is faster on a processor's smallest feature maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# Below this many output positions in a batch, oneDNN spends longer reordering the weights than multiplying.
_FEW_POSITIONS = 512


class SmallMapConv2d(nn.Conv2d):
    """Bias-free, with padding 1. On few positions it is one matrix product over unfolded patches."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        batch, _, height, width = input.shape
        step = self.stride[0]
        few = batch * height * width <= _FEW_POSITIONS * step**2
        if not few or input.device.type != "cpu":
            return super().forward(input)
        padded = functional.pad(input.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        shifts = [padded[:, y : y + height : step, x : x + width : step] for y in range(3) for x in range(3)]
        return functional.linear(torch.cat(shifts, dim=-1), self.weight.permute(0, 2, 3, 1).flatten(1)).permute(
            0, 3, 1, 2
        )
