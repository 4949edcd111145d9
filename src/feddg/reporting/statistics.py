"""Means over seeds, and differences paired by seed, as text."""

from collections.abc import Collection, Mapping
from statistics import fmean, stdev

from feddg.evaluation.intervals import Estimate, student

MISSING = "–"
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "auroc": "AUROC",
    "average_precision": "average precision",
    "ece": "calibration error",
}
_FEWEST_PAIRS = 3


def heading(metric: str) -> str:
    return METRIC_NAMES[metric][0].upper() + METRIC_NAMES[metric][1:]


def mean_text(values: Collection[float]) -> str:
    """Seeds that agree print no ±, any more than one seed does: "± 0.0" would pass for certainty."""
    if not values:
        return MISSING
    spread = round(stdev(values), 1) if len(values) > 1 else 0
    return f"{fmean(values):.1f}" + f" ± {spread:.1f}" * (spread > 0)


def interval_text(estimate: Estimate | None) -> str:
    return "{:.1f} [{:.1f}, {:.1f}]".format(*estimate) if estimate else MISSING


def count_text(hits: float, images: float) -> str:
    """A mean over seeds need not be whole."""
    return f"{hits:,.1f}".removesuffix(".0") + f" of {images:,.0f}"


def signed(value: float) -> str:
    return f"{value:+z.1f}".replace("-", "−")


def paired_interval(ours: Mapping[int, float], baseline: Mapping[int, float]) -> tuple[float, float, float] | None:
    """The mean difference over shared seeds, and Student's 95% interval. None with fewer than three, or no spread."""
    differences = [ours[seed] - baseline[seed] for seed in ours if seed in baseline]
    if len(differences) < _FEWEST_PAIRS or stdev(differences) < 1e-9:
        return None
    reach = student(len(differences) - 1) * stdev(differences) / len(differences) ** 0.5
    return fmean(differences), fmean(differences) - reach, fmean(differences) + reach


def paired_text(ours: Mapping[int, float], baseline: Mapping[int, float]) -> str:
    interval = paired_interval(ours, baseline)
    return "{} [{}, {}]".format(*map(signed, interval)) if interval else MISSING
