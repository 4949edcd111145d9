"""The frozen encoder. The cache, prediction, saliency and ONNX all run this code.

`images` is always float32 [B, 3, 224, 224] in [0, 1].
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from feddg.compute.device import Device, full_precision
from feddg.errors import FedDGError
from feddg.pretrained.convert import create_network, timm_builds
from feddg.pretrained.fused import fuse_for_batches, fuse_for_one_image
from feddg.pretrained.hub import from_hub
from feddg.pretrained.options import GRID, IMAGE_SIZE, LEVELS, WIDTH, EncoderOptions, FrozenOptions, PartsOptions


class Encoder(nn.Module):
    """From images to `batch.parts`, without SAM or views. It can be differentiated and exported.

    `parts.regions=image` gives [B, D]. `cells`, like `sam`, gives CCNet's initial state, [B, 3, 196, 256].
    `encoder.models` gives [B, 1 + views, D], of unit length and with an equal share for each model.
    `encoder.last_blocks` gives [B, rows, C]: the feature, cut into rows as wide as a token, and then the tokens.
    """

    def __init__(self, options: FrozenOptions, parts_version: int) -> None:
        super().__init__()
        self.options = options
        if isinstance(options, PartsOptions):
            self.towers: Any = nn.ModuleList([parts_tower(options, parts_version)])
        else:
            self.towers = nn.ModuleList(open_tower(name, options.last_blocks) for name in options.weights)

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(options := self.options, PartsOptions):
            vectors = self.towers[0].regions(images, options.regions)
            return vectors[:, 0] if options.regions == "image" else torch.stack([vectors] * LEVELS, dim=1)
        return assemble([[each[:, None] for each in tower.encode(images, options)] for tower in self.towers], options)


class Tower(nn.Module):
    """One pretrained network with its preprocessing, and the ways to read vectors from it."""

    def __init__(self, body: Any, size: int, mean: Any, deviation: Any, interpolation: str = "bilinear") -> None:
        super().__init__()
        self.body: Any = body
        self.size, self.interpolation = size, interpolation
        self.mean = nn.Buffer(torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.deviation = nn.Buffer(torch.tensor(deviation).view(3, 1, 1), persistent=False)
        self.eval().requires_grad_(False)

    @classmethod
    def of_timm(cls, body: Any, interpolation: str = "bilinear") -> Self:
        config = body.pretrained_cfg
        return cls(body, config["input_size"][-1], config["mean"], config["std"], interpolation)

    def prepared(self, images: Tensor, crop_fraction: float = 1.0) -> Tensor:
        """Return the images after timm's evaluation transform."""
        if (side := int(self.size / crop_fraction)) != IMAGE_SIZE:
            images = resized(images, side, self.interpolation).clamp(0, 1)
        margin = round((side - self.size) / 2)
        crop = slice(margin, margin + self.size)
        return (images[:, :, crop, crop] - self.mean) / self.deviation

    def encode(self, images: Tensor, options: EncoderOptions) -> list[Tensor]:
        """Return the features [B, D], and then those at `depths`, or the tokens [B, N, C] that enter `last_blocks`."""
        body, last_blocks = self.body, options.last_blocks
        if options.depths:
            states, maps = body.forward_intermediates(self.prepared(images))
            return [self.pooled(states), *mean_tokens(maps, options.depths)]
        if not last_blocks:
            return [self.pooled(body.forward_features(self.prepared(images)))]
        tokens = body.blocks[:-last_blocks](body.norm_pre(body._pos_embed(body.patch_embed(self.prepared(images)))))
        return [self.pooled(body.norm(body.blocks[-last_blocks:](tokens))), tokens]

    def pooled(self, states: Tensor) -> Tensor:
        """Return features of unit length, from the network's last tokens or feature map."""
        feature = self.body.forward_head(states, pre_logits=True)
        # A class token gains from the mean of the patches beside it.
        if getattr(self.body, "global_pool", None) == "token":
            feature = torch.cat([feature, states[:, self.body.num_prefix_tokens :].mean(dim=1)], dim=1)
        return functional.normalize(feature.float(), dim=1)

    def regions(self, images: Tensor, regions: str) -> Tensor:
        """Return a vector for each cell, [B, 196, 256], or any class token and the mean of the map, [B, 1, D]."""
        class_token, grid = self._feature_map(images)
        if regions == "image":
            return torch.cat([*class_token, grid.mean(dim=(2, 3))], dim=1)[:, None]
        return project(resized(grid, GRID, "bilinear").flatten(2).mT)

    def masked_images(self, image: Tensor, masks: Tensor, at_once: int) -> Tensor:
        """Return the paper's embeddings, [M, 256]: the feature of one image, black outside each mask."""
        crop, chunks = self.body.pretrained_cfg["crop_pct"], masks.split(at_once)
        return project(torch.cat([self.body(self.prepared(image * some[:, None], crop)) for some in chunks]).float())

    def under_masks(self, images: Tensor, masks: Iterable[Tensor]) -> list[Tensor]:
        """Return their approximation for each image, [M, 256]: one pass over it, pooled under each of its masks."""
        grids = self._feature_map(images)[1]
        return [project(pool_under_masks(grid, own)) for grid, own in zip(grids, masks, strict=True)]

    def _feature_map(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the class token [B, C], in a list that is empty if there is none, and the map [B, C, h, w]."""
        states = self.body.forward_features(self.prepared(images)).float()
        if states.ndim == 4:
            return [], states.permute(0, 3, 1, 2) if getattr(self.body, "output_fmt", None) == "NHWC" else states
        prefix = getattr(self.body, "num_prefix_tokens", 0)
        side = round((states.shape[1] - prefix) ** 0.5)
        return [states[:, 0]] if prefix else [], states[:, prefix:].mT.unflatten(2, (side, side))


class HubTower(Tower):
    """A model that only transformers can build."""

    def encode(self, images: Tensor, options: EncoderOptions) -> list[Tensor]:
        is_paired = hasattr(self.body, "get_image_features")
        run = self.body.get_image_features if is_paired else self.body
        output = run(pixel_values=self.prepared(images), output_hidden_states=bool(options.depths))
        if is_paired:
            feature = output.pooler_output
        # Not its `pooler_output`: a classifier's checkpoint has no weights for that layer.
        elif (states := output.last_hidden_state).ndim == 4:
            feature = states.mean(dim=(2, 3))
        else:
            feature = torch.cat([states[:, 0], states.mean(dim=1)], dim=1)
        # The first of the hidden states has passed no block.
        inner = mean_tokens(output.hidden_states[1:], options.depths) if options.depths else []
        return [functional.normalize(feature.float(), dim=1), *inner]


def mean_tokens(states: Sequence[Tensor], depths: Sequence[float]) -> list[Tensor]:
    """Return the mean of the layer-normalised tokens at each depth, [B, C], from every block's output.

    An output is tokens [B, N, C] or a map [B, C, h, w].
    """
    chosen = [states[max(round(depth * len(states)), 1) - 1].float() for depth in depths]
    tokens = [each.flatten(2).mT if each.ndim == 4 else each for each in chosen]
    return [functional.layer_norm(each, each.shape[2:]).mean(dim=1) for each in tokens]


def open_tower(name: str, last_blocks: int = 0, device: Device | None = None) -> Tower:
    """Return the tower of one of `encoder.models`. With `device`, it gets faster layers that serve inference alone."""
    if timm_builds(name):
        tower = Tower.of_timm(create_network(name))
    else:
        processor, body = from_hub("AutoImageProcessor", name), from_hub("AutoModel", name)
        size = getattr(getattr(body.config, "vision_config", body.config), "image_size", IMAGE_SIZE)
        tower = HubTower(body, size, processor.image_mean, processor.image_std)
    if last_blocks and not isinstance(tower.body, VisionTransformer):
        raise FedDGError(f"encoder.last_blocks needs SigLIP, DINOv2 or a plain ViT of timm, and {name} is none")
    if last_blocks and last_blocks > len(tower.body.blocks):
        raise FedDGError(f"encoder.last_blocks is {last_blocks}, and {name} has {len(tower.body.blocks)} blocks")
    if device:
        fuse_for_batches(tower, device)
    return tower


def parts_tower(options: PartsOptions, version: int, device: Device | None = None) -> Tower:
    """Return the tower of `parts.encoder`, which resizes images as its network was trained to have them."""
    body = create_network(options.encoder, smooth_positions=version == 1)
    if device:
        fuse_for_one_image(body.to(memory_format=torch.channels_last), device)
    return Tower.of_timm(body, body.pretrained_cfg["interpolation"]).to(device.where if device else "cpu")


def assemble(outputs: list[list[Tensor]], options: EncoderOptions) -> Tensor:
    """Return `batch.parts` from what `Tower.encode` gives for each model, with the views as a second dimension."""
    if options.last_blocks:
        features, tokens = outputs[0]
        return torch.cat([features[:, 0].unflatten(1, (-1, tokens.shape[3])), tokens[:, 0].float()], dim=1)
    # The sums that a site sends grow with the square of the width, so the inner features are narrowed.
    inner = [functional.normalize(project(each), dim=2) for own in outputs for each in own[1:]]
    return functional.normalize(torch.cat([*(own[0] for own in outputs), *inner], dim=2), dim=2)


def pool_under_masks(grid: Tensor, masks: Tensor) -> Tensor:
    """Return means of `grid` [C, h, w], each patch weighted by its share inside a mask. An empty mask gives zeros."""
    with full_precision(grid):
        coverage = functional.adaptive_avg_pool2d(masks.float(), (grid.shape[1], grid.shape[2])).flatten(1)
        return coverage @ grid.flatten(1).T / coverage.sum(dim=1, keepdim=True).clamp_min(1e-6)


def project(vectors: Tensor) -> Tensor:
    """Bring vectors to CCNet's width, by a fixed orthogonal map that is fitted to no data."""
    with full_precision(vectors):
        return vectors if vectors.shape[-1] == WIDTH else vectors @ _projection(vectors.shape[-1]).to(vectors.device)


def resized(maps: Tensor, side: int, mode: str) -> Tensor:
    """Resize square maps as torch does with antialiasing, by matrix products that every runtime computes alike."""
    matrix = _resizing(maps.shape[-1], side, mode).to(maps.device)
    with full_precision(maps):
        return matrix @ maps @ matrix.T


@cache
@torch.inference_mode(False)
def _resizing(before: int, after: int, mode: str) -> Tensor:
    return functional.interpolate(torch.eye(before)[None, None], (after, before), mode=mode, antialias=True)[0, 0]


@cache
@torch.inference_mode(False)
def _projection(width: int) -> Tensor:
    # RandomState's stream is frozen, so stored caches and bundles stay valid under later NumPy versions.
    left, _, right = np.linalg.svd(np.random.RandomState(0).standard_normal((width, WIDTH)), full_matrices=False)
    return torch.from_numpy(left @ right).float()
