"""Sums over images from which a class-weighted ridge head follows in closed form."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import one_hot


@dataclass(frozen=True)
class Moments:
    """Each image counts by its class's weight, shared among its views. Those of several sites add up."""

    # [classes], [classes, D] and [D, D]: the sums of 1, x and x xᵀ.
    mass: Tensor
    sums: Tensor
    gram: Tensor
    # [D, D]: that of x xᵀ if each image lay at its site's mean of its class.
    site_gram: Tensor

    @classmethod
    def of_site(cls, batches: Iterator[tuple[Tensor, Tensor]], class_weights: Tensor) -> "Moments":
        """From features [B, views, D] and labels [B], in float64."""
        mass = sums = gram = torch.zeros((), dtype=torch.float64)
        for features, labels in batches:
            views = features.shape[1]
            rows, labels = features.flatten(0, 1).double(), labels.repeat_interleave(views)
            weights = class_weights[labels, None] / views
            targets = one_hot(labels, len(class_weights)) * weights
            mass, sums, gram = mass + targets.sum(dim=0), sums + targets.T @ rows, gram + (rows * weights).T @ rows
        return cls(mass, sums, gram, _gram_of_means(mass, sums))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Moments":
        return cls(*(tensors[field.name].cpu() for field in fields(cls)))

    def __sub__(self, other: "Moments") -> "Moments":
        return Moments(**{name: mine - vars(other)[name] for name, mine in vars(self).items()})


def class_weights(counts: Tensor, *, balanced: bool) -> Tensor:
    """Their mean over the images is 1."""
    if not balanced:
        return torch.ones(len(counts), dtype=torch.float64)
    return counts.sum() / ((counts > 0).sum() * counts.double().clamp_min(1))


def ridge_heads(
    moments: Moments, prior: Tensor, shrinks: Sequence[float], pulls: Sequence[float], penalties: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Weights [shrinks, pulls, penalties, classes, D] and their biases, for scores near 1 and 0.

    Each minimises the weighted mean of ‖W x + b − y‖², plus λ ‖W − pull · a · prior‖², plus shrink · tr(W S Wᵀ).
    S is the scatter of the sites' means of one class about their common mean. a is the multiple of `prior`
    [classes, D] that fits best, and never below 0, so names that mean nothing pull towards nothing.
    """
    total = moments.mass.sum()
    mean, shares = moments.sums.sum(dim=0) / total, moments.mass / total
    covariance = moments.gram / total - mean.outer(mean)
    cross = moments.sums / total - shares.outer(mean)
    between_sites = (moments.site_gram - _gram_of_means(moments.mass, moments.sums)) / total
    prior = prior.double() - prior.double().mean(dim=0)
    prior = prior * ((cross * prior).sum() / (prior @ covariance * prior).sum().clamp_min(1e-30)).clamp_min(0)
    lambdas = torch.tensor(penalties, dtype=torch.float64)[:, None, None]
    targets = cross + lambdas * torch.tensor(pulls, dtype=torch.float64)[:, None, None, None] * prior
    heads = []
    for shrink in shrinks:
        values, vectors = torch.linalg.eigh(covariance + shrink * between_sites)
        heads.append(targets @ vectors / (values.clamp_min(0) + lambdas) @ vectors.T)
    weights = torch.stack(heads)
    return weights, shares - weights @ mean


def _gram_of_means(mass: Tensor, sums: Tensor) -> Tensor:
    # After a site's own moments are taken from the sum, a class that it alone has is left with rounding errors.
    return sums.T @ (sums * torch.where(mass > 1e-4, 1 / mass, 0)[:, None])
