"""Where the evidence lies, for a ViT or a head on frozen encoders, which end in no map that Grad-CAM could use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import interpolate

_SIDE = 56


def evidence(network: nn.Module, logits: Callable[[], Tensor], last_blocks: int = 1) -> tuple[Tensor, Tensor] | None:
    """Maps [B, 56, 56] with a maximum of 1, and the predicted classes. None unless `network` holds a model of timm.

    To first order, a map says how much of the class's lead is lost if a place is replaced by its image's average.
    """
    with _tapping(network, last_blocks) as tapped:
        scores = logits()
    if not tapped:
        return None
    lead = (scores.amax(dim=1) - scores.mean(dim=1)).sum()
    maps = []
    for (body, states), gradient in zip(tapped, torch.autograd.grad(lead, [each for _, each in tapped]), strict=True):
        grid = _as_grid(body, states.detach())
        lost = (_as_grid(body, gradient) * (grid - grid.mean(dim=(2, 3), keepdim=True))).sum(dim=1, keepdim=True)
        maps.append(interpolate(lost * lost[0].numel(), _SIDE, mode="bilinear")[:, 0])
    joined = torch.stack(maps).sum(dim=0).relu()
    return joined / joined.amax(dim=(1, 2), keepdim=True).clamp_min(1e-12), scores.argmax(dim=1)


@contextmanager
def _tapping(network: nn.Module, last_blocks: int) -> Iterator[list[tuple[Any, Tensor]]]:
    """Gathers each ViT's tokens before its last blocks, and any other model's last features."""
    tapped: list[tuple[Any, Tensor]] = []

    def tap(body: Any, compute: Callable[..., Tensor], *given: Any) -> Tensor:
        tapped.append((body, compute(*given).detach().requires_grad_()))
        return tapped[-1][1]

    places: list[tuple[Any, Any, str]] = [
        # A class token has read the patches by the end of the last block, so a later tap would miss its share.
        (body, [body.norm_pre, *body.blocks][-1 - last_blocks], "forward")
        if isinstance(body, VisionTransformer)
        else (body, body, "forward_features")
        for body in network.modules()
        if hasattr(body, "pretrained_cfg")
    ]
    for body, layer, name in places:
        setattr(layer, name, partial(tap, body, getattr(layer, name)))
    try:
        yield tapped
    finally:
        for _, layer, name in places:
            delattr(layer, name)


def _as_grid(body: Any, states: Tensor) -> Tensor:
    """[B, C, h, w]."""
    if states.ndim == 4:
        return states.permute(0, 3, 1, 2) if getattr(body, "output_fmt", None) == "NHWC" else states
    patches = states[:, getattr(body, "num_prefix_tokens", 0) :]
    return patches.mT.unflatten(2, (round(patches.shape[1] ** 0.5), -1))
