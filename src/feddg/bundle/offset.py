"""Estimates what a new site adds to every image's logits, from its unlabelled images.

The logits' mean moves with that offset, but also with the site's mix of classes, and no statistic tells the two apart
for sure. So only a part of it is removed, and none where the site may be mostly of one class.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

# The part that is removed when in doubt, without and with known shares of the classes.
_PART, _PART_WITH_SHARES = 0.5, 0.6
# Two signs of a site that is mostly one class: the mean's length against the logits' spread, and how far the commonest
# prediction's share lies from even towards all. The part falls to nothing between each one's two values.
_FAR, _ONE_SIDED = (0.55, 0.8), (0.45, 0.6)
# Between these values of `_distinctness`, the part rises to the whole.
_DISTINCT = (0.45, 0.7)
_ITERATIONS, _DRAWS = 200, 4000


class Offset(NamedTuple):
    # The estimate, [classes], and the part of it to remove.
    logits: np.ndarray
    part: float


def site_offset(logits: np.ndarray, shares: np.ndarray | None = None) -> Offset:
    """Return the offset of logits [N, classes]. `shares` are the classes' at the site, if they are known."""
    logits = logits - logits.mean(axis=1, keepdims=True)
    mean, spread = logits.mean(axis=0), float(np.sqrt(logits.var(axis=0).sum()))
    if spread < 1e-6:
        return Offset(mean, 0)
    if shares is None:
        even, commonest = 1 / len(mean), np.bincount(logits.argmax(axis=1)).max() / len(logits)
        signs = {_FAR: np.linalg.norm(mean) / spread, _ONE_SIDED: (commonest - even) / (1 - even)}
        offset, part = mean, min(float(np.interp(sign, limits, (_PART, 0))) for limits, sign in signs.items())
    else:
        offset, part = _offset_for(logits, shares), _PART_WITH_SHARES
    return Offset(offset, float(np.interp(_distinctness(logits - mean), _DISTINCT, (part, 1))))


def _offset_for(logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the offset without which the mean probabilities equal the shares, given those as the prior."""
    # A class that is said to be absent would need an infinite one.
    shares = (shares + 1e-3) / (shares + 1e-3).sum()
    offset = np.zeros(len(shares))
    for _ in range(_ITERATIONS):
        offset += np.log(softmax(logits - offset + np.log(shares), axis=1).mean(axis=0).clip(1e-12) / shares)
    return offset - offset.mean()


def _distinctness(centred: np.ndarray) -> float:
    """Return 0 for logits that lie as one normal cloud does, and about 1 for a tight, equal cluster for each class."""

    def lead(logits: np.ndarray) -> float:
        return float(np.median(np.diff(np.sort(logits, axis=1)[:, -2:])))

    cloud = np.random.default_rng(0).standard_normal((_DRAWS, len(centred))) @ centred / np.sqrt(len(centred))
    # Such clusters lead by about 0.75 times the number of classes as much as their cloud does.
    return (lead(centred) / max(lead(cloud), 1e-12) - 1) / (0.75 * centred.shape[1] - 1)
