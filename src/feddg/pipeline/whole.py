"""A bundle as plain torch modules, frozen encoder included, with no cache and no faster forms of any layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from feddg.parts.embed import project
from feddg.parts.options import GRID, IMAGE_SIZE, LEVELS, PartsOptions
from feddg.weights.networks import create_network

# Pillow resizes with integers: its weights are multiples of 1 / _ONE.
_ONE = 1 << 22


def to_squares(images: Tensor, size: int, keep_aspect: bool) -> Tensor:
    """`to_square` bit for bit, from uint8 [B, H, W, 3] to [B, 3, size, size] in 0 to 255.

    H and W enter only as the lengths of tensors, so that one traced graph serves every size.
    """
    rows, columns = (torch.arange(images.shape[axis]).double() for axis in (1, 2))
    lengths = torch.stack([rows.max(), columns.max()]) + 1
    sides = torch.full_like(lengths, size)
    if keep_aspect:
        sides = ((lengths * size + (lengths.max() / 2).floor()) / lengths.max()).floor().clamp_min(1)
    down, across = (_bilinear(places, lengths[axis], sides[axis], size) for axis, places in enumerate((rows, columns)))
    # Pillow rounds after each pass, and begins with the height if that shrinks by much more than the width.
    is_tall = lengths[0] - sides[0] > (2 * (lengths[1] - sides[1])).clamp_min(0)
    given = (images.permute(0, 3, 1, 2).double(), down, across)
    if torch.compiler.is_exporting():
        return torch.cond(is_tall, _height_first, _width_first, given)
    return (_height_first if is_tall else _width_first)(*given)


def _height_first(pixels: Tensor, down: Tensor, across: Tensor) -> Tensor:
    return _rounded(_rounded(down.T @ pixels) @ across).float().contiguous()


def _width_first(pixels: Tensor, down: Tensor, across: Tensor) -> Tensor:
    return _rounded(down.T @ _rounded(pixels @ across)).float().contiguous()


def _rounded(weighted: Tensor) -> Tensor:
    return (weighted / _ONE + 0.5).floor()


def _bilinear(places: Tensor, length: Tensor, side: Tensor, size: int) -> Tensor:
    """Pillow's weights, [length, size], for a line that becomes `side` long, in the middle of `size`."""
    scale, targets = length / side, torch.arange(size).double() - ((size - side) / 2).floor()
    weights = (1 - (places[:, None] + 0.5 - (targets + 0.5) * scale).abs() / scale.clamp_min(1)).clamp_min(0)
    weights = weights / weights.sum(dim=0).clamp_min(0.125)
    return (weights * _ONE + 0.5).floor() * ((targets >= 0) & (targets < side)).double()


class PartsNetwork(nn.Module):
    """From images [B, 3, 224, 224] in [0, 1] to the parts of whole images or cells, but for the cache's float16."""

    def __init__(self, options: PartsOptions, version: int) -> None:
        super().__init__()
        self.regions = options.regions
        self.network: Any = create_network(options.encoder, smooth_positions=version == 1)
        self.eval().requires_grad_(False)
        config = self.network.pretrained_cfg
        self.resize = nn.Buffer(_resizing(IMAGE_SIZE, config["input_size"][-1], config["interpolation"]))
        self.mean, self.deviation = (nn.Buffer(torch.tensor(config[key]).view(3, 1, 1)) for key in ("mean", "std"))
        with torch.no_grad():
            side = self._features(torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE))[1].shape[-1]
        self.to_cells = nn.Buffer(_resizing(side, GRID, "bilinear"))

    def forward(self, images: Tensor) -> Tensor:
        class_token, grid = self._features(images)
        if self.regions == "image":
            return torch.cat([*class_token, grid.mean(dim=(2, 3))], dim=1)
        cells = (self.to_cells @ grid @ self.to_cells.T).flatten(2).mT
        return torch.stack([project(cells.flatten(0, 1)).unflatten(0, (-1, GRID * GRID))] * LEVELS, dim=1)

    def _features(self, images: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """The class token [B, C], if there is one, and the feature map."""
        if len(self.resize) != IMAGE_SIZE:
            images = (self.resize @ images @ self.resize.T).clamp(0, 1)
        features = self.network.forward_features((images - self.mean) / self.deviation)
        if features.ndim == 4:
            return [], features.permute(0, 3, 1, 2) if getattr(self.network, "output_fmt", None) == "NHWC" else features
        prefix = getattr(self.network, "num_prefix_tokens", 0)
        side = round((features.shape[1] - prefix) ** 0.5)
        return [features[:, 0]] * min(prefix, 1), features[:, prefix:].mT.unflatten(2, (side, side))


def _resizing(before: int, after: int, mode: str) -> Tensor:
    """torch's antialiased resizing as a matrix, [after, before], which every runtime computes alike."""
    return functional.interpolate(torch.eye(before)[None, None], (after, before), mode=mode, antialias=True)[0, 0]
