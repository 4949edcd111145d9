"""Pretrained feature extractors by Hugging Face name, as timm models without a classifier."""

from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional

from feddg.errors import FedDGError
from feddg.weights.hub import load_strictly, read_weights, repository, weights_file
from feddg.weights.resnet import RESNET18, resnet18_weights

_DINOV2_SIZE = 224
_TIMM_NAMES = {
    RESNET18: "resnet18.tv_in1k",
    **{f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2.lvd142m" for size in ("small", "base", "large")},
}
_DINOV2_RENAMES = [
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
]


def timm_name(name: str) -> str:
    model = repository(name)
    if model in _TIMM_NAMES:
        return _TIMM_NAMES[model]
    architecture = model.removeprefix("timm/")
    if architecture == model or architecture not in timm.list_pretrained():
        raise FedDGError(f"unknown network {name!r}: use timm/<architecture>.<tag>, or one of {', '.join(_TIMM_NAMES)}")
    return architecture


def create_network(name: str, *, pretrained: bool = True, smooth_positions: bool = False) -> Any:
    """Its `pretrained_cfg` holds the preprocessing. `smooth_positions` gives the DINOv2 of parts of version 1."""
    architecture = timm_name(name)
    arguments: dict[str, Any] = {"num_classes": 0}
    overlay: dict[str, Any] = {}
    if "dinov2" in architecture:
        arguments["img_size"] = _DINOV2_SIZE
        overlay["input_size"] = (3, _DINOV2_SIZE, _DINOV2_SIZE)
    if pretrained and name.startswith("timm/"):
        overlay["file"] = str(weights_file(name))
        try:
            return timm.create_model(architecture, pretrained=True, pretrained_cfg_overlay=overlay, **arguments)
        except (RuntimeError, SafetensorError) as error:
            raise FedDGError(f"{overlay['file']} does not hold the weights of {name}") from error
    network: Any = timm.create_model(architecture, pretrained_cfg_overlay=overlay, **arguments)
    if pretrained:
        if repository(name) == RESNET18:
            tensors = resnet18_weights()
        else:
            tensors = _dinov2_weights(name, network.patch_embed.grid_size, smooth_positions)
        load_strictly(network, tensors, name)
    return network


def _dinov2_weights(name: str, grid: tuple[int, int], smooth_positions: bool) -> dict[str, Tensor]:
    tensors = read_weights(name, _DINOV2_RENAMES)
    tensors.pop("mask_token", None)
    for key in [key for key in tensors if ".query." in key]:
        projections = [tensors.pop(key.replace("query", role)) for role in ("query", "key", "value")]
        tensors[key.replace("query", "qkv")] = torch.cat(projections)
    if "pos_embed" in tensors:
        tensors["pos_embed"] = _resized_positions(tensors["pos_embed"], grid, smooth_positions)
    return tensors


def _resized_positions(positions: Tensor, grid: tuple[int, int], antialias: bool) -> Tensor:
    """From [1, 1 + side², C]. DINOv2's own code resizes them bicubically and, unlike timm, does not antialias."""
    side = round((positions.shape[1] - 1) ** 0.5)
    patches = positions[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    resized = functional.interpolate(patches, grid, mode="bicubic", antialias=antialias)
    return torch.cat([positions[:, :1], resized.flatten(2).mT], dim=1)
