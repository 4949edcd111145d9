"""Grad-CAM (Selvaraju et al., 2017), as in MCSAD's Fig. 3."""

import torch
from torch import Tensor

from feddg.data.examples import Batch
from feddg.models.base import Backbone
from feddg.models.inference import evaluating


def grad_cam(model: Backbone, batch: Batch) -> Tensor | None:
    """Where the evidence for each image's predicted class lies: [B, H, W] with a maximum of 1, if there is a map."""
    with evaluating(model):
        with torch.no_grad():
            features = model.forward_features(batch)
        if features.ndim < 4:
            return None
        features.requires_grad_()
        gradient = torch.autograd.grad(model.forward_head(features).amax(dim=1).sum(), features)[0]
    evidence = (gradient.mean(dim=(-2, -1), keepdim=True) * features.detach()).flatten(1, -3).sum(dim=1).relu()
    return evidence / evidence.amax(dim=(1, 2), keepdim=True).clamp_min(1e-12)
