"""How far two predictions lie apart, where neither is the teacher."""

from torch import Tensor


def symmetric_divergence(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """The mean of KL both ways, for each row of logits. Both sides get a gradient."""
    one, other = (first / temperature).log_softmax(dim=1), (second / temperature).log_softmax(dim=1)
    return ((one.exp() - other.exp()) * (one - other)).sum(dim=1) / 2
