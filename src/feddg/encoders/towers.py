"""An encoder's image tower, by its name in timm or on the hub."""

from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from feddg.errors import FedDGError
from feddg.weights.hub import repository
from feddg.weights.networks import create_network, timm_name
from feddg.weights.siglip import SIGLIP, siglip_network
from feddg.weights.transformers_hub import from_hub


class Tower(nn.Module):
    """From images [B, 3, 224, 224] in [0, 1] to features [B, D] of unit length, through `states`."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, body: Any, size: int, mean: Any, deviation: Any) -> None:
        super().__init__()
        self.body: Any = body
        self.size = size
        for name, values in (("mean", mean), ("deviation", deviation)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        self.eval().requires_grad_(False)

    def prepared(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self.size:
            images = functional.interpolate(images, self.size, mode="bilinear", antialias=True)
        return (images - self.mean) / self.deviation

    def states(self, images: Tensor) -> Tensor:
        """What the tower pools: tokens [B, N, C], or a feature map."""
        return self.body.forward_features(self.prepared(images))

    def pooled(self, states: Tensor) -> Tensor:
        feature = self.body.forward_head(states, pre_logits=True)
        # A class token gains from the mean of the patches beside it.
        if getattr(self.body, "global_pool", None) == "token":
            feature = torch.cat([feature, states[:, self.body.num_prefix_tokens :].mean(dim=1)], dim=1)
        return functional.normalize(feature.float(), dim=1)

    def forward(self, images: Tensor) -> Tensor:
        return self.pooled(self.states(images))

    def tokens(self, images: Tensor, last_blocks: int) -> Tensor:
        """[B, N, C], as they enter a ViT's last blocks."""
        body = self.body
        tokens = body.norm_pre(body._pos_embed(body.patch_embed(self.prepared(images))))
        return body.blocks[: len(body.blocks) - last_blocks](tokens)

    def from_tokens(self, tokens: Tensor, last_blocks: int) -> Tensor:
        return self.pooled(self.body.norm(self.body.blocks[len(self.body.blocks) - last_blocks :](tokens)))


class HubTower(Tower):
    """A model of transformers, whose pooling cannot be run apart."""

    def states(self, images: Tensor) -> Tensor:
        if hasattr(self.body, "get_image_features"):
            return self.body.get_image_features(pixel_values=self.prepared(images)).pooler_output
        states = self.body(pixel_values=self.prepared(images)).last_hidden_state
        # Not its `pooler_output`: a classifier's checkpoint has no weights for that layer.
        return states.mean(dim=(2, 3)) if states.ndim == 4 else torch.cat([states[:, 0], states.mean(dim=1)], dim=1)

    def pooled(self, states: Tensor) -> Tensor:
        return functional.normalize(states.float(), dim=1)


def open_tower(name: str, last_blocks: int = 0, *, pretrained: bool = True) -> Tower:
    if repository(name) in SIGLIP or _timm_builds(name):
        body = (siglip_network if repository(name) in SIGLIP else create_network)(name, pretrained=pretrained)
        config = body.pretrained_cfg
        tower = Tower(body, config["input_size"][-1], config["mean"], config["std"])
    else:
        tower = _hub_tower(name)
    if last_blocks and not isinstance(tower.body, VisionTransformer):
        raise FedDGError(f"encoder.last_blocks needs SigLIP, DINOv2 or a plain ViT of timm, and {name} is none")
    if last_blocks and last_blocks > len(tower.body.blocks):
        raise FedDGError(f"encoder.last_blocks is {last_blocks}, and {name} has {len(tower.body.blocks)} blocks")
    return tower


def _timm_builds(name: str) -> bool:
    try:
        return bool(timm_name(name))
    except FedDGError:
        if name.startswith("timm/"):
            raise
        return False


def _hub_tower(name: str) -> Tower:
    processor, body = from_hub("AutoImageProcessor", name), from_hub("AutoModel", name)
    size = getattr(getattr(body.config, "vision_config", body.config), "image_size", 224)
    return HubTower(body, size, processor.image_mean, processor.image_std)
