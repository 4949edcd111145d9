"""Small helpers for arrays."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")
_MOST_GROUPS = 5


def numbered(names: Iterable[Hashable]) -> np.ndarray:
    """Return a number for each name, from 0 in the order in which the names first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


def left_out_together(sites: Sequence[T]) -> list[Sequence[T]]:
    """Return the groups to leave out in turn. Beyond five sites, some share a group, which bounds the cost."""
    return [sites[start::_MOST_GROUPS] for start in range(min(len(sites), _MOST_GROUPS))]
