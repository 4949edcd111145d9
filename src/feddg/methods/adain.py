"""A feature map's style: its mean and standard deviation per sample and channel."""

import torch
from torch import Tensor


def style(features: Tensor, *, epsilon: float = 1e-5, unbiased: bool = False) -> tuple[Tensor, Tensor]:
    """MCSAD's Eq. 1 and 2: μ and σ, each float32 [B, C, 1, 1]. ε keeps σ positive on a constant channel."""
    positions = features.shape[2] * features.shape[3]
    mean = features.float().mean(dim=(2, 3), keepdim=True)
    squares = (features - mean).square().sum(dim=(2, 3), keepdim=True)
    return mean, (squares / max(positions - unbiased, 1) + epsilon).sqrt()


def with_style(features: Tensor, old: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor]) -> Tensor:
    """MCSAD's Eq. 3, or AdaIN: σ̂ (f − μ) / σ + μ̂."""
    (mean, deviation), (new_mean, new_deviation) = old, new
    scale = new_deviation / deviation
    return torch.addcmul(new_mean - scale * mean, features, scale).to(features.dtype)
