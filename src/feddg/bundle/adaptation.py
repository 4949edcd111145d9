"""Changes a trained model for one new site, from that site's images alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from feddg.bundle.offset import site_offset
from feddg.data.batches import Batch
from feddg.data.shifts import zoomed
from feddg.errors import FedDGError
from feddg.models.base import Backbone
from feddg.models.ensemble import Ensemble

_STEPS, _BATCH, _RATE = 40, 25, 0.005
# The old scores' size against the labels', and the penalty against the features' variance.
_TRUST, _PENALTY = 0.8, 1.0
# From least-squares scores to logits.
_SCALE = 8


class Member(NamedTuple):
    """A linear head, and its features of the site's images."""

    head: nn.Linear
    features: Tensor


def is_fine_tuned(model: Backbone) -> bool:
    """Return whether labels adapt it by gradient steps, as for a CNN. Other models get new heads, in closed form."""
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    return has_batch_norm and not model.regions and not model.reads_encoder


@torch.no_grad()
def without_labels(model: Backbone, batches: Sequence[Batch], shares: np.ndarray | None = None) -> float:
    """Take the site's offset off the model's logits, as far as that is safe, and return the part that was taken."""
    members, logits = _members(model, batches)
    offset = site_offset(logits.numpy(), shares)
    for head, features in members:
        weight, bias = _read(head)
        _write(head, weight, bias - offset.part * torch.from_numpy(offset.logits), features.mean(dim=0))
    return offset.part


def with_labels(model: Backbone, batches: Sequence[Batch], random: np.random.Generator, *, turn: bool = False) -> str:
    """Adapt the model, and return what was done. `turn` says that the images have no upright."""
    labels = torch.cat([batch.labels for batch in batches])
    if len(labels.unique()) < 2:
        raise FedDGError("labelled images of one class cannot adapt a model: add another class, or use --unlabelled")
    if is_fine_tuned(model):
        _fine_tune(model, torch.cat([batch.images for batch in batches]), labels, random, turn)
        return f"it was fine-tuned for {_STEPS} steps"
    members, _ = _members(model, batches)
    for head, features in members:
        _write(head, *refitted(_read(head)[0], features, labels.cpu()), features.mean(dim=0))
    return f"{'its head was' if len(members) == 1 else 'both of its heads were'} refitted, from the old weights"


def refitted(weight: Tensor, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Class-weighted ridge on what the old head leaves unexplained. A class without images keeps its old row."""
    targets = one_hot(labels, len(weight)).to(features)
    counts = targets.sum(dim=0)
    shares = 1 / (counts[labels, None] * (counts > 0).sum())
    mean, frequencies = (shares * features).sum(dim=0), (shares * targets).sum(dim=0)
    roots = (shares * len(labels)).sqrt()
    centred, targets, prior = roots * (features - mean), roots * (targets - frequencies), weight - weight.mean(dim=0)
    prior = prior * _TRUST * targets.norm() / (centred @ prior.T).norm().clamp_min(1e-12)
    left = (targets - centred @ prior.T) * (counts > 0)
    penalty = (_PENALTY * centred.square().sum(dim=1).mean()).clamp_min(1e-12) * torch.eye(len(mean))
    weight = prior + torch.linalg.solve(centred.T @ centred + penalty, centred.T @ left).T
    return _SCALE * weight, _SCALE * (frequencies - weight @ mean)


def _fine_tune(model: Backbone, images: Tensor, labels: Tensor, random: np.random.Generator, turn: bool) -> None:
    """Classes are drawn alike. Those without images stay out of the loss, so that it does not unlearn them."""
    present, numbers, counts = labels.unique(return_inverse=True, return_counts=True)
    chances = (1 / (counts[numbers].double() * len(present))).cpu().numpy()
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], _RATE, momentum=0.9)
    torch.manual_seed(random.integers(2**31))
    model.train()
    for _ in range(_STEPS):
        rows = np.arange(len(labels)) if len(labels) <= _BATCH else random.choice(len(labels), _BATCH, p=chances)
        shown = zoomed(images[rows].contiguous(), random, turn, turn).contiguous(memory_format=torch.channels_last)
        optimizer.zero_grad()
        loss = cross_entropy(model(Batch(shown, labels[rows]))[:, present], numbers[rows])
        loss.backward()
        optimizer.step()
    model.eval()
    if not loss.isfinite():
        raise FedDGError("fine-tuning on these images diverged")


@torch.no_grad()
def _members(model: Backbone, batches: Sequence[Batch]) -> tuple[list[Member], Tensor]:
    """Return the heads whose mean gives the model's logits, and those logits."""
    head = getattr(model, "head", None)
    if type(head) is not nn.Linear or set(model.regions) - {"image"}:
        raise FedDGError("only a model that ends in a linear head on one feature vector can be adapted")
    logits, vectors = [], []
    for batch in batches:
        logits.append(model.forward_head(features := model.forward_features(batch)))
        vectors.append(features if isinstance(model, Ensemble) else model.pool(features))
    features = torch.cat(vectors).cpu().double()
    heads = [model.probe, head] if isinstance(model, Ensemble) else [head]
    members = map(Member, heads, features.split([each.in_features for each in heads], dim=1))
    return list(members), torch.cat(logits).cpu().double()


def _read(head: nn.Linear) -> tuple[Tensor, Tensor]:
    weight = head.weight.detach().cpu().double()
    return weight, weight.new_zeros(len(weight)) if head.bias is None else head.bias.detach().cpu().double()


@torch.no_grad()
def _write(head: nn.Linear, weight: Tensor, bias: Tensor, mean: Tensor) -> None:
    if head.bias is None:
        # Features of unit length all have nearly the same product with their mean, which can stand in for a 1.
        weight = weight + bias.outer(mean) / mean.dot(mean)
    else:
        head.bias.copy_(bias)
    head.weight.copy_(weight)
