"""Accuracy, per-class accuracy and the confusion matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def score(labels: Sequence[int], predictions: Sequence[int], classes: int) -> dict[str, Any]:
    """In percent. The matrix has a row per true class, and a class without images has no accuracy."""
    confusion = np.zeros((classes, classes), int)
    np.add.at(confusion, (list(labels), list(predictions)), 1)
    return {
        "accuracy": 100 * int(confusion.trace()) / len(labels),
        "per_class": [
            100 * int(row[true]) / int(row.sum()) if row.any() else None for true, row in enumerate(confusion)
        ],
        "confusion": confusion.tolist(),
    }
