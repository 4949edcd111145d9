"""Grad-CAM (Selvaraju et al., 2017), as in MCSAD's Fig. 3."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

from feddg.data.batches import Batch
from feddg.models.base import Backbone
from feddg.models.ensemble import Ensemble
from feddg.models.inference import evaluating


def grad_cam(model: Backbone, batch: Batch) -> Tensor | None:
    """Return where the evidence for each predicted class lies, as [B, H, W] with a maximum of 1, or None."""
    with evaluating(model):
        with torch.no_grad():
            features = model.forward_features(batch)
        if features.ndim < 4:
            return None
        features.requires_grad_()
        gradient = torch.autograd.grad(model.forward_head(features).amax(dim=1).sum(), features)[0]
    evidence = (gradient.mean(dim=(-2, -1), keepdim=True) * features.detach()).flatten(1, -3).sum(dim=1).relu()
    return evidence / evidence.amax(dim=(1, 2), keepdim=True).clamp_min(1e-12)


_SIDE = 56
# A ViT keeps facts of the whole image in a few background tokens, which would outshine all others.
_CAP = 0.97


def evidence(network: nn.Module, logits: Callable[[], Tensor]) -> tuple[Tensor, Tensor] | None:
    """Maps [B, 56, 56] with a maximum of 1, and the predicted classes. None unless `network` holds a model of timm.

    At each layer it takes what the class's lead would lose, to first order, if a place became its image's median.
    A map is the smoothed sum of those losses, where that is above its median.
    """
    with _tapping(network) as tapped:
        scores = logits()
    if not tapped:
        return None
    lead = (scores.amax(dim=1) - scores.mean(dim=1)).sum()
    gradients = torch.autograd.grad(lead, [states for _, states in tapped])
    maps = [
        _lost(_as_grid(body, states.detach()), _as_grid(body, gradient))
        for (body, states), gradient in zip(tapped, gradients, strict=True)
    ]
    summed = torch.stack(maps).sum(dim=0)
    above = (summed - _quantile(summed, 0.5)).relu()[:, 0]
    return above / above.amax(dim=(1, 2), keepdim=True).clamp_min(1e-12), scores.argmax(dim=1)


def _lost(grid: Tensor, gradient: Tensor) -> Tensor:
    """Return [B, 1, 56, 56], with a mean that does not depend on the number of places."""
    lost = (gradient * (grid - _quantile(grid, 0.5))).sum(dim=1, keepdim=True).relu()
    smooth = avg_pool2d(lost.minimum(_quantile(lost, _CAP)), 3, stride=1, padding=1, count_include_pad=False)
    return interpolate(smooth * lost[0].numel(), _SIDE, mode="bilinear")


def _quantile(grid: Tensor, share: float) -> Tensor:
    return grid.flatten(2).quantile(share, dim=2)[..., None, None]


@contextmanager
def _tapping(network: nn.Module) -> Iterator[list[tuple[Any, Tensor]]]:
    """Gathers a ViT's tokens before and after each block, an ensemble's blocks, and other models' last features."""
    tapped: list[tuple[Any, Tensor]] = []
    places: list[tuple[Any, Any, str]] = []

    def tap(body: Any, compute: Callable[..., Tensor], *given: Any) -> Tensor:
        tapped.append((body, compute(*given).requires_grad_()))
        return tapped[-1][1]

    for body in network.modules():
        if isinstance(body, VisionTransformer):
            places += [(body, layer, "forward") for layer in (body.norm_pre, *body.blocks)]
        elif isinstance(body, Ensemble):
            places.append((body, body, "block"))
        elif hasattr(body, "pretrained_cfg"):
            places.append((body, body, "forward_features"))
    for body, layer, name in places:
        setattr(layer, name, partial(tap, body, getattr(layer, name)))
    try:
        yield tapped
    finally:
        for _, layer, name in places:
            delattr(layer, name)


def _as_grid(body: Any, states: Tensor) -> Tensor:
    """Return the states as [B, C, h, w]."""
    if states.ndim == 4:
        return states.permute(0, 3, 1, 2) if getattr(body, "output_fmt", None) == "NHWC" else states
    patches = states[:, getattr(body, "num_prefix_tokens", 0) :]
    return patches.mT.unflatten(2, (round(patches.shape[1] ** 0.5), -1))
