"""Sums over images from which a class-weighted ridge head follows in closed form."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor, einsum
from torch.nn.functional import one_hot


@dataclass(frozen=True)
class Moments:
    """Weighted sums over images, whose views share their weight. Those of several sites add up."""

    # [classes], [classes, D] and [D, D]: the sums of 1, x and x xᵀ.
    mass: Tensor
    sums: Tensor
    gram: Tensor
    # [D, D]: that of x xᵀ if each image lay at its site's mean of its class.
    site_gram: Tensor

    @classmethod
    def of_site(cls, batches: Iterable[tuple[Tensor, Tensor]], class_weights: Tensor) -> "Moments":
        """Sum batches of features [B, views, D] and labels [B], in float64."""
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

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(**{name: mine + vars(other)[name] for name, mine in vars(self).items()})

    def __sub__(self, other: "Moments") -> "Moments":
        return Moments(**{name: mine - vars(other)[name] for name, mine in vars(self).items()})

    def scaled(self, gains: Tensor) -> "Moments":
        """Return the moments of the features after each is multiplied by its gain."""
        both = gains.outer(gains)
        return Moments(self.mass, self.sums * gains, self.gram * both, self.site_gram * both)

    def reweighted(self, by_class: Tensor) -> "Moments":
        """Return the moments with each class's mean weighed anew. The scatter within the classes stays as it is."""
        mass, sums = self.mass * by_class, self.sums * by_class[:, None]
        change = _gram_of_means(mass, sums) - _gram_of_means(self.mass, self.sums)
        return Moments(mass, sums, self.gram + change, self.site_gram + change)

    @property
    def mean(self) -> Tensor:
        return self.sums.sum(dim=0) / self.mass.sum()

    @property
    def covariance(self) -> Tensor:
        return self.gram / self.mass.sum() - self.mean.outer(self.mean)

    @property
    def within_classes(self) -> Tensor:
        """Return the covariance of the images about their classes' means."""
        return (self.gram - _gram_of_means(self.mass, self.sums)) / self.mass.sum()

    @property
    def between_sites(self) -> Tensor:
        """Return the covariance of the sites' means of one class about their common mean."""
        return (self.site_gram - _gram_of_means(self.mass, self.sums)) / self.mass.sum()


class Heads(NamedTuple):
    """A candidate head for each shrink, pull and penalty."""

    # [shrinks, pulls, penalties, classes, D], and the same without D.
    weights: Tensor
    biases: Tensor
    # [shrinks, 1, penalties]: the degrees of freedom for each image, after Golub et al. (1979).
    leverage: Tensor


def class_weights(counts: Tensor, *, balanced: bool) -> Tensor:
    """Return the weight of each class's images. Their mean over the images is 1."""
    if not balanced:
        return torch.ones(len(counts), dtype=torch.float64)
    return counts.sum() / ((counts > 0).sum() * counts.double().clamp_min(1))


def ridge_heads(
    moments: Moments, prior: Tensor, shrinks: Sequence[float], pulls: Sequence[float], penalties: Sequence[float]
) -> Heads:
    """Return the heads whose scores are near 1 for an image's class, and near 0 for the others.

    Each minimises the weighted mean of ‖W x + b − y‖², plus λ ‖W − pull · a · prior‖², plus shrink · tr(W S Wᵀ).
    S is the scatter of the sites' means of one class about their common mean. a is the multiple of `prior`
    [classes, D] that fits best, and never below 0, so names that mean nothing pull towards nothing.
    """
    total, mean = moments.mass.sum(), moments.mean
    shares, covariance, between_sites = moments.mass / total, moments.covariance, moments.between_sites
    cross = moments.sums / total - shares.outer(mean)
    prior = prior.double() - prior.double().mean(dim=0)
    prior = prior * ((cross * prior).sum() / (prior @ covariance * prior).sum().clamp_min(1e-30)).clamp_min(0)
    lambdas = torch.tensor(penalties, dtype=torch.float64)[:, None, None]
    targets = cross + lambdas * torch.tensor(pulls, dtype=torch.float64)[:, None, None, None] * prior
    values, vectors = torch.linalg.eigh(torch.stack([covariance + shrink * between_sites for shrink in shrinks]))
    values = values.clamp_min(0)[:, None, None, None]
    weights = einsum("splcd,sed->splce", einsum("plcd,sde->splce", targets, vectors) / (values + lambdas), vectors)
    # The bias is one more degree of freedom.
    leverage = (1 + (values / (values + lambdas)).sum(dim=(-2, -1))) / total
    return Heads(weights, shares - weights @ mean, leverage)


def _gram_of_means(mass: Tensor, sums: Tensor) -> Tensor:
    # After a site's own moments are taken from the sum, a class that it alone has is left with rounding errors.
    return sums.T @ (sums * torch.where(mass > 1e-4, 1 / mass, 0)[:, None])
