"""What adapting without labels does at a site where nine in ten images are of one class."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from feddg.bundle.offset import site_offset
from feddg.core.files import read_json, write_json
from feddg.records.record import Record
from stages.common import REPORTS

_FILE = REPORTS / "skewed_sites.json"
# The fewest images of a class for it to be the common one, and for its sensitivity to count.
_LEAST_COMMON, _LEAST_SCORED = 20, 5


def keep_skewed(out: Path, records: Sequence[Record]) -> None:
    """Add the gains in balanced accuracy, without and with known shares, from the predictions in a run's folder."""
    gains = {
        f"{record.held_out}/{name}": both
        for record in records
        for name, both in _gains(out / f"predictions/{record.name}.csv", record.classes)
    }
    write_json(_FILE, (read_json(_FILE) if _FILE.exists() else {}) | {records[0].dataset: gains})


def _gains(file: Path, classes: list[str]) -> Iterator[tuple[str, str]]:
    """Adapt on each class with a ninth as many other images, and score on the whole site."""
    table, random = pd.read_csv(file), np.random.default_rng(0)
    logits = np.log(table[[f"p({name})" for name in classes]].to_numpy().clip(1e-6))
    labels = table["label"].map(classes.index).to_numpy()
    counts = np.bincount(labels, minlength=len(classes))

    def score(logits: np.ndarray) -> float:
        hits = np.bincount(labels, logits.argmax(axis=1) == labels, len(classes))
        return 100 * float(np.mean(hits[counts >= _LEAST_SCORED] / counts[counts >= _LEAST_SCORED]))

    for common in np.flatnonzero(counts >= _LEAST_COMMON):
        others = random.choice(np.flatnonzero(labels != common), counts[common] // 9, replace=False)
        rows = np.concatenate([np.flatnonzero(labels == common), others])
        shares = np.bincount(labels[rows], minlength=len(classes)) / len(rows)
        offsets = (site_offset(logits[rows], known) for known in (None, shares))
        yield classes[common], " ".join(f"{score(logits - o.part * o.logits) - score(logits):+.1f}" for o in offsets)
