"""What differs between sites, drawn at random for each image of a batch: scale, turn, sharpness, stain and light."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from feddg.compute.device import upload

_ZOOM, _GAIN = 1.4, 1.2
# The widest blur's deviation, as a share of the side.
_BLUR = 0.02


def shifted(
    images: Tensor, random: np.random.Generator, *, turn: bool = False, mirror: bool = False, stain: bool = True
) -> Tensor:
    """Return float32 images [B, 3, S, S] in [0, 1] as another site might have made them.

    `turn` suits images that have no upright, as under a microscope. Without `stain` they keep their hue.
    """
    images = blurred(zoomed(images.contiguous(), random, turn, mirror), random)
    return (stained if stain else relit)(images, random).contiguous(memory_format=torch.channels_last)


def zoomed(images: Tensor, random: np.random.Generator, turn: bool, mirror: bool) -> Tensor:
    """Scale and move each image, and fill the edges with its reflection."""
    count = len(images)
    scale, angle = _ZOOM ** random.uniform(-1, 1, count), random.uniform(0, 2 * np.pi if turn else 0, count)
    sign = random.choice([-1, 1], count) if mirror else 1
    cosine, sine, (across, down) = scale * np.cos(angle), scale * np.sin(angle), random.uniform(-0.12, 0.12, (2, count))
    rows = np.array([[cosine * sign, -sine, across], [sine * sign, cosine, down]])
    affine = upload(rows, images.device, images.dtype).permute(2, 0, 1)
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def blurred(images: Tensor, random: np.random.Generator) -> Tensor:
    """Blur half of the images, each with a Gaussian of its own width."""
    count, side = len(images), images.shape[-1]
    deviation = np.maximum(random.uniform(-1, 1, (count, 1, 1)) * _BLUR * side, 1e-3)
    kernels = np.exp(-0.5 * ((np.arange(side) - np.arange(side)[:, None]) / deviation) ** 2)
    # Far tails would be denormal numbers, with which a product is many times slower.
    kernels[kernels < 1e-6] = 0
    along = upload(kernels / kernels.sum(axis=2, keepdims=True), images.device, images.dtype)[:, None]
    return along @ images @ along.mT


def relit(images: Tensor, random: np.random.Generator) -> Tensor:
    """Make each image a little brighter or darker."""
    gains = _GAIN ** random.uniform(-1, 1, (len(images), 1, 1, 1))
    return (images * upload(gains, images.device, images.dtype)).clamp(0, 1)


def stained(images: Tensor, random: np.random.Generator) -> Tensor:
    """Mix, scale and offset the channels of optical density, on which dyes and lamps act linearly."""
    count = len(images)
    mixing = (np.eye(3) + random.normal(0, 0.15, (count, 3, 3))) * 1.5 ** random.uniform(-1, 1, (count, 1, 1))
    offset = random.normal(0, 0.1, (count, 3, 1)) + random.uniform(-0.1, 0.3, (count, 1, 1))
    density = -((images.flatten(2) + 0.02) / 1.02).log()
    density = upload(mixing, images.device, images.dtype) @ density + upload(offset, images.device, images.dtype)
    return (1.02 * (-density).exp() - 0.02).clamp(0, 1).view_as(images)
