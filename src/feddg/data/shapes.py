"""The sizes and shapes of a site's images, as sums that it can send."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from feddg.core.schema import Options
from feddg.data.dataset import Item

# No model reads more.
_LARGEST_SIDE = 224
# Padding is called for if the logarithm of the images' aspect has this standard deviation.
_VARIED = 0.5

_Sum = Annotated[int, Field(ge=0, le=10**12)]


class Shapes(Options):
    images: _Sum = 0
    # The sum of each image's side, which is the root of its area, up to 224.
    sides: _Sum = 0
    # The summed squares of the logarithm of each image's aspect, about its site's mean, in hundredths.
    aspects: _Sum = 0

    @classmethod
    def of_site(cls, items: Sequence[Item]) -> Self:
        if not (known := [item for item in items if item.width]):
            return cls()
        sides = sum(min(round(math.sqrt(item.width * item.height)), _LARGEST_SIDE) for item in known)
        spread = np.var([math.log(item.width / item.height) for item in known])
        return cls(images=len(known), sides=sides, aspects=round(100 * len(known) * float(spread)))

    def __add__(self, other: "Shapes") -> "Shapes":
        return Shapes(**{name: mine + getattr(other, name) for name, mine in self})

    @property
    def side(self) -> float:
        """Return the images' mean side."""
        return self.sides / self.images if self.images else _LARGEST_SIDE

    @property
    def aspect_factor(self) -> float:
        """Return the factor by which an image's aspect typically differs from its site's usual one."""
        return math.exp(min(math.sqrt(self.aspects / 100 / max(self.images, 1)), 10))

    @property
    def vary(self) -> bool:
        """Return whether squashing would distort the images in very different ways."""
        return self.aspect_factor >= math.exp(_VARIED)
