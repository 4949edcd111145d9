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


def standard_error(values: Collection[float]) -> float:
    """0 for one value."""
    return stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0


def error_text(values: Collection[float]) -> str:
    error = round(standard_error(values), 1)
    return f"{fmean(values):.1f}" + f" ± {error:.1f}" * (error > 0) if values else MISSING


def paired_p(ours: Mapping[int, float], baseline: Mapping[int, float]) -> float | None:
    """Of Student's two-sided test over the shared seeds, wherever `paired_interval` has one."""
    from scipy.special import stdtr

    if paired_interval(ours, baseline) is None:
        return None
    differences = [ours[seed] - baseline[seed] for seed in ours if seed in baseline]
    return 2 * float(stdtr(len(differences) - 1, -abs(fmean(differences)) / standard_error(differences)))


def holm(chances: Mapping[str, float]) -> dict[str, float]:
    """p-values that allow for there being several (Holm, 1979)."""
    adjusted, most = {}, 0.0
    for place, name in enumerate(sorted(chances, key=chances.__getitem__)):
        adjusted[name] = most = min(1, max(most, (len(chances) - place) * chances[name]))
    return adjusted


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
