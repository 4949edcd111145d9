"""The triplet loss that EISNet and MASF share."""

from torch import Tensor


def triplet_loss(
    anchors: Tensor, others: Tensor, positive: Tensor, negative: Tensor, margin: float, most: int
) -> Tensor:
    """The mean of d(a, p)² − d(a, n)² + margin, over each anchor's `most` worst negatives inside the margin.

    `positive` and `negative` are masks [anchors, others]. p is the furthest positive.
    """
    distances = anchors.square().sum(dim=1, keepdim=True) - 2 * anchors @ others.T + others.square().sum(dim=1)
    furthest = (distances * positive).amax(dim=1, keepdim=True)
    losses = (furthest - distances + margin).clamp_min(0) * (negative & positive.any(dim=1, keepdim=True))
    worst = losses.topk(min(most, len(others)), dim=1).values
    return (worst.sum(dim=1) / (worst > 0).sum(dim=1).clamp_min(1)).mean()
