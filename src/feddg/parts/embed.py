"""A frozen encoder's vectors for masks, grid cells or a whole image."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import center_crop, normalize

from feddg.device import Device
from feddg.parts.layers import freeze
from feddg.parts.masks import Masks
from feddg.parts.options import GRID, WIDTH, PartsOptions
from feddg.parts.shards import Entry
from feddg.weights.networks import create_network

_MASKED_IMAGES_AT_ONCE = 8


class Embedder:
    """Makes one image's entry in the cache."""

    def __init__(self, options: PartsOptions, device: Device, version: int) -> None:
        self.options = options
        self.encoder = Encoder(options.encoder, device, smooth_positions=version == 1)

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray, masks: Masks | None) -> Entry:
        encoder = self.encoder
        if masks is None:
            vectors = encoder.cells(pixels) if self.options.regions == "cells" else encoder.whole(pixels)
            return {"vectors": vectors.half().cpu().numpy()}
        by_mask = encoder.masked_images if self.options.variant == "exact" else encoder.under_masks
        vectors = by_mask(pixels, torch.from_numpy(masks.distinct).to(encoder.device.where))
        return {"vectors": vectors.half().cpu().numpy(), "index": masks.index, "areas": masks.areas}


class Encoder:
    """Every method takes one image, uint8 [224, 224, 3], so a vector never depends on other images."""

    def __init__(self, name: str, device: Device, *, smooth_positions: bool = False) -> None:
        self.device = device
        self.network = create_network(name, smooth_positions=smooth_positions).to(memory_format=torch.channels_last)
        freeze(self.network, device)
        self.config = self.network.pretrained_cfg

    def masked_images(self, pixels: np.ndarray, masks: Tensor) -> Tensor:
        """The paper's embedding, [M, 256]: the pooled feature of the image, black outside the mask."""
        image = self._tensor(pixels)
        vectors = []
        for chunk in masks.split(_MASKED_IMAGES_AT_ONCE):
            with self.device.autocast():
                vectors.append(self.network(self._prepare(image * chunk[:, None], self.config["crop_pct"])))
        return project(torch.cat(vectors).float())

    def under_masks(self, pixels: np.ndarray, masks: Tensor) -> Tensor:
        """The approximation, [M, 256]: one pass, pooled under each mask."""
        return project(pool_under_masks(self._features(pixels)[1], masks))

    def cells(self, pixels: np.ndarray) -> Tensor:
        """[196, 256]: the feature map, resized to the grid."""
        grid = functional.interpolate(self._features(pixels)[1][None], (GRID, GRID), mode="bilinear", antialias=True)
        return project(grid[0].flatten(1).T)

    def whole(self, pixels: np.ndarray) -> Tensor:
        """[1, D]: the class token, if the encoder has one, and the mean of the feature map."""
        class_token, grid = self._features(pixels)
        return torch.cat([class_token, grid.mean(dim=(1, 2))])[None]

    def _features(self, pixels: np.ndarray) -> tuple[Tensor, Tensor]:
        """The class token, [C] or empty, and the feature map, [C, h, w]."""
        with self.device.autocast():
            features = self.network.forward_features(self._prepare(self._tensor(pixels), 1.0))[0].float()
        if features.ndim == 3:
            channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
            return features.new_empty(0), features.permute(2, 0, 1) if channels_last else features
        prefix = getattr(self.network, "num_prefix_tokens", 0)
        side = round((len(features) - prefix) ** 0.5)
        return features[: min(prefix, 1)].flatten(), features[prefix:].T.reshape(-1, side, side)

    def _tensor(self, pixels: np.ndarray) -> Tensor:
        return torch.tensor(pixels, device=self.device.where).permute(2, 0, 1)[None] / 255

    def _prepare(self, images: Tensor, crop_fraction: float) -> Tensor:
        """timm's evaluation transform, on a batch."""
        size = self.config["input_size"][-1]
        resized = int(size / crop_fraction)
        if resized != images.shape[-1]:
            images = functional.interpolate(images, resized, mode=self.config["interpolation"], antialias=True)
        return normalize(center_crop(images.clamp(0, 1), [size]), self.config["mean"], self.config["std"])


def pool_under_masks(grid: Tensor, masks: Tensor) -> Tensor:
    """Means of `grid` [C, h, w], each patch weighted by its share inside a mask. An empty mask gives zeros."""
    coverage = functional.adaptive_avg_pool2d(masks.float(), (grid.shape[1], grid.shape[2])).flatten(1)
    return coverage @ grid.flatten(1).T / coverage.sum(dim=1, keepdim=True).clamp_min(1e-6)


def project(vectors: Tensor) -> Tensor:
    """To CCNet's width, by a fixed orthogonal map that is fitted to no data."""
    return vectors if vectors.shape[1] == WIDTH else vectors @ _projection(vectors.shape[1]).to(vectors.device)


@cache
def _projection(width: int) -> Tensor:
    # RandomState's stream is frozen, so stored caches and bundles stay valid under later NumPy versions.
    left, _, right = np.linalg.svd(np.random.RandomState(0).standard_normal((width, WIDTH)), full_matrices=False)
    return torch.from_numpy(left @ right).float()
