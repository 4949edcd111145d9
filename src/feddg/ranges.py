"""Where a search looks for one setting's value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feddg.errors import FedDGError


@dataclass(frozen=True)
class Range:
    """Real numbers from `low` to `high`. With `log`, each decade is as likely as another."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not (0 if self.log else -math.inf) < self.low < self.high < math.inf:
            raise FedDGError(f"a range goes from low to high{', above 0' * self.log}, not {self.low} to {self.high}")

    def at(self, share: float) -> float:
        return self.low * (self.high / self.low) ** share if self.log else self.low + share * (self.high - self.low)


# A range, or the values to choose among.
Searchable = Range | Sequence[Any]
