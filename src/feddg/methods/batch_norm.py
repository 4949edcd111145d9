"""Extra passes that must not count, or must count several times, in BatchNorm's running statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def statistics_updated(model: nn.Module, times: int) -> Iterator[None]:
    """Have each pass move the running statistics as far as `times` equal passes would."""
    layers = {layer: layer.momentum for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)}
    for layer, momentum in layers.items():
        layer.momentum = 1 - (1 - (momentum or 0)) ** times
    try:
        yield
    finally:
        for layer, momentum in layers.items():
            layer.momentum = momentum
