"""Means over seeds, and differences paired by seed, as text."""

from collections.abc import Collection, Mapping
from statistics import fmean, stdev

MISSING = "–"
_FEWEST_PAIRS = 3


def mean_text(values: Collection[float]) -> str:
    """One seed has no spread, so it prints no ±."""
    if not values:
        return MISSING
    return f"{fmean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def signed(value: float) -> str:
    return f"{value:+z.1f}".replace("-", "−")


def paired_interval(ours: Mapping[int, float], baseline: Mapping[int, float]) -> tuple[float, float, float] | None:
    """The mean difference over shared seeds, and Student's 95% interval. None with fewer than three."""
    differences = [ours[seed] - baseline[seed] for seed in ours if seed in baseline]
    if len(differences) < _FEWEST_PAIRS:
        return None
    from scipy.special import stdtrit

    reach = float(stdtrit(len(differences) - 1, 0.975)) * stdev(differences) / len(differences) ** 0.5
    return fmean(differences), fmean(differences) - reach, fmean(differences) + reach


def paired_text(ours: Mapping[int, float], baseline: Mapping[int, float]) -> str:
    interval = paired_interval(ours, baseline)
    return "{} [{}, {}]".format(*map(signed, interval)) if interval else MISSING
