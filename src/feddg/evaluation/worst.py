"""The held-out errors that a reader should see first."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from feddg.scores import log_probabilities

_MOST_ERRORS, _SIZE = 6, 128


def worst_errors(logits: np.ndarray, labels: np.ndarray) -> list[dict[str, Any]]:
    """The most confident. The true classes take turns, so that a common one does not hide a rare one's."""
    logs = log_probabilities(logits)
    wrong = np.flatnonzero(logs.argmax(axis=1) != labels)
    turns: dict[int, int] = {}
    seen: Counter[int] = Counter()
    for row in sorted(wrong.tolist(), key=lambda row: (-logs[row].max(), logs[row, labels[row]])):
        turns[row] = seen[labels[row]]
        seen[labels[row]] += 1
    return [
        {
            "row": row,
            "label": int(labels[row]),
            "predicted": int(logs[row].argmax()),
            "confidence": round(float(np.exp(logs[row].max())), 4),
        }
        for row in sorted(turns, key=turns.__getitem__)[:_MOST_ERRORS]
    ]


def strip(pictures: Sequence[np.ndarray]) -> Image.Image:
    """Squares, side by side."""
    return Image.fromarray(np.hstack([np.asarray(Image.fromarray(each).resize((_SIZE, _SIZE))) for each in pictures]))
