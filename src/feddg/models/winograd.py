"""A 3x3 convolution in a quarter of the multiplications: Winograd's F(4x4, 3x3), as in Lavin and Gray (2016)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
# More would overflow a processor's cache.
_TILES_AT_ONCE = 800


def tile_count(height: int, width: int) -> int:
    return -(height // -4) * -(width // -4)


def winograd(features: Tensor, weight: Tensor) -> Tensor:
    """`conv2d(features, weight, padding=1)` to within rounding, channels last."""
    height, width = features.shape[2:]
    to_input, to_kernel, to_output = (
        torch.kron(*[weight.new_tensor(rows)] * 2) for rows in (_INPUT, _KERNEL_24THS, _OUTPUT)
    )
    kernels = _transformed(to_kernel / 24**2, weight.permute(2, 3, 0, 1))
    padded = functional.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
    outputs = []
    for images in padded.split(max(1, _TILES_AT_ONCE // tile_count(height, width))):
        tiles = _Tiles.apply(images)
        done = _transformed(to_output, _products(_transformed(to_input, tiles), kernels))
        outputs.append(done.view(4, 4, *tiles.shape[2:5], -1).permute(2, 3, 0, 4, 1, 5))
    return torch.cat(outputs).flatten(3, 4).flatten(1, 2)[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def _products(tiles: Tensor, kernels: Tensor) -> Tensor:
    """[points, tiles, C out]. One side must be copied into its transpose, now or as a gradient: take the smaller."""
    return tiles @ kernels.mT if tiles.shape[1] >= tiles.shape[2] else (kernels @ tiles.mT).mT


def _transformed(matrix: Tensor, tiles: Tensor) -> Tensor:
    """[points, tiles, C], from a tensor that starts with the points of a tile and ends with the channels."""
    return (matrix @ tiles.reshape(matrix.shape[1], -1)).view(len(matrix), -1, tiles.shape[-1])


def _tile_view(padded: Tensor) -> Tensor:
    """[6, 6, B, rows, columns, C] of [B, H, W, C]. Neighbouring tiles overlap by two."""
    return padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)


class _Tiles(torch.autograd.Function):
    """`unfold`'s own backward pass is slow."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor) -> Tensor:
        ctx.shape = padded.shape
        return _tile_view(padded).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.new_zeros(ctx.shape)
        # Within each of these quarters no two tiles overlap.
        for rows in (slice(4), slice(4, 6)):
            for columns in (slice(4), slice(4, 6)):
                _tile_view(total)[rows, columns].add_(gradient[rows, columns])
        return total
