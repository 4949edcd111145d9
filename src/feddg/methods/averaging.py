"""A weighted mean of models, folded in one at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor


class RunningMean:
    """Holds one model's worth of memory, however many are added. Integer counters stay integers."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._types: dict[str, torch.dtype] = {}
        self._total = 0.0

    def add(self, tensors: Mapping[str, Tensor], weight: float) -> None:
        self._total += weight
        for name, tensor in tensors.items():
            if name not in self._sums:
                self._types[name] = tensor.dtype
                self._sums[name] = torch.zeros_like(tensor, dtype=None if tensor.is_floating_point() else torch.float64)
            self._sums[name].add_(tensor, alpha=weight)

    def take(self) -> dict[str, Tensor]:
        """The mean, after which it is empty again."""
        means = {name: total.div_(self._total) for name, total in self._sums.items()}
        self._sums, self._total = {}, 0.0
        return {
            name: mean if self._types[name].is_floating_point else mean.round().to(self._types[name])
            for name, mean in means.items()
        }
