"""Temperature scaling (Guo et al., 2017), and the threshold for a wanted sensitivity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from feddg.evaluation.intervals import wilson
from feddg.scores import Summary, log_probabilities
from feddg.stored import Stored

# Logits [N, classes], and the true classes [N].
Scored = tuple[np.ndarray, np.ndarray]

_TEMPERATURES = (0.02, 100)
_FEWEST_POSITIVES = 20


class Calibration(Stored):
    """As a bundle stores it."""

    # Where the temperature, and the scores behind a threshold, come from.
    basis: Literal["left-out images", "left-out summaries", "source validation", "none"] = "none"
    # None leaves the logits as they are.
    temperature: float | None = Field(None, ge=_TEMPERATURES[0], le=_TEMPERATURES[1])
    sites: list[str] = []
    images: int = 0
    # See `calibration_errors`.
    ece_before: float | None = None
    ece_after: float | None = None

    @property
    def where(self) -> str:
        if self.basis == "source validation":
            return "On validation images of the training sites, which are easier than a new site's"
        return "At sites left out of training" if len(self.sites) > 1 else "At the one site left out of training"

    def describe(self) -> str:
        left_out = f"{self.images:,} images of {', '.join(self.sites)}, scored by models trained without their site"
        if self.basis == "left-out summaries" and self.temperature is None:
            return (
                "Its confidence is not calibrated: the sites sent only summaries, which give no temperature for more "
                f"than two classes. A threshold for a wanted sensitivity comes from the summaries of {left_out}."
            )
        if self.basis == "none":
            return "Its confidence is not calibrated, and it has no scores to take a threshold for a sensitivity from."
        if self.temperature is None:
            return (
                "Its confidence is not calibrated, since no run left out one of its own training sites. A threshold "
                f"for a wanted sensitivity comes from {self.images:,} validation images of those sites instead, and "
                "will do worse at a new one."
            )
        summaries = "the summaries of " * (self.basis == "left-out summaries")
        text = f"Its confidence is calibrated (temperature {self.temperature:.2f}) on {summaries}{left_out}."
        if self.ece_before is None or self.ece_after is None:
            return text
        return (
            f"{text} A site's calibration error was {self.ece_before:.1f} points on average, and {self.ece_after:.1f} "
            "with the temperature that the other sites give."
        )


def fit_temperature(sites: Sequence[Scored]) -> float:
    """What to divide the logits by for the least cross-entropy. It changes no label."""
    from scipy.optimize import minimize_scalar

    logits, labels = (np.concatenate(each) for each in zip(*sites, strict=True))
    # As in Platt's scaling: n images without an error do not show that there will be none.
    doubt = 1 / (len(labels) + 2)
    targets = np.full(logits.shape, doubt / max(logits.shape[1] - 1, 1))
    targets[np.arange(len(labels)), labels] = 1 - doubt

    def loss(log_temperature: float) -> float:
        return -float((targets * log_probabilities(logits / math.exp(log_temperature))).sum())

    return math.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x)


def calibration_errors(sites: Sequence[Scored]) -> tuple[float, float]:
    """The mean over two sites or more, in percent: as they are, and each at the temperature fitted to the others."""
    errors = [
        [
            Summary.of(logits / temperature, labels).metrics()["ece"]
            for temperature in (1, fit_temperature([*sites[:number], *sites[number + 1 :]]))
        ]
        for number, (logits, labels) in enumerate(sites)
    ]
    before, after = np.array(errors).mean(axis=0).tolist()
    return before, after


def bin_odds(places: np.ndarray, classes: int) -> np.ndarray:
    """The log-odds at these places in a summary's histograms, where 0 is the start of the first bin and 1 the end."""
    return np.sinh(12 * places - 6) / 8 - math.log(max(classes - 1, 1))


def from_histograms(histograms: np.ndarray) -> Scored:
    """With two classes, a summary gives each image's logits to within a bin."""
    counts = histograms[1]
    odds = bin_odds((np.arange(counts.shape[1]) + 0.5) / counts.shape[1], 2)
    labels, bins = (np.repeat(each.ravel(), counts.ravel()) for each in np.indices(counts.shape))
    return np.column_stack([np.zeros(len(bins)), odds[bins]]), labels


@dataclass(frozen=True)
class Rate:
    """So many of so many images."""

    hits: int
    images: int

    @property
    def percent(self) -> float:
        return 100 * self.hits / self.images

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%, in percent."""
        return wilson(self.percent, self.images)[1:]

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.percent:.0f}% ({self.hits:,} of {self.images:,}; 95% interval {low:.0f} to {high:.0f})"


@dataclass(frozen=True)
class OperatingPoint:
    """An image counts as `positive` from the probability `threshold` on."""

    positive: str
    wanted: float
    threshold: float
    # What to expect.
    sensitivity: Rate
    specificity: Rate
    # Too few images had the class for the threshold to be trusted.
    too_few: bool
    # All this in plain words.
    summary: str


def operating_point(
    histograms: np.ndarray, sites: Sequence[str], positive: str, wanted: float, classes: int, where: str
) -> OperatingPoint:
    """`histograms` is [sites, 2, bins]: the class's scores for the other images and for its own, of which it has some.

    What to expect is counted at each site with the threshold that the other sites give, as a new site would get it.
    """
    start, own = _first_bin(histograms[:, 1].sum(axis=0), wanted), histograms[:, 1]
    starts = [_first_bin(rest, wanted) if (rest := own.sum(axis=0) - each).any() else start for each in own]
    found = [Rate(int(each[at:].sum()), int(each.sum())) for each, at in zip(own, starts, strict=True)]
    cleared = sum(int(each[:at].sum()) for each, at in zip(histograms[:, 0], starts, strict=True))
    sensitivity = Rate(sum(each.hits for each in found), int(own.sum()))
    specificity = Rate(cleared, int(histograms[:, 0].sum()))
    threshold = 1 / (1 + math.exp(-bin_odds(np.array(start / own.shape[1]), classes))) if start else 0
    # With fewer, a threshold under all of them would still miss the wanted sensitivity one time in twenty.
    needed = max(_FEWEST_POSITIVES, math.ceil(math.log(0.05) / math.log(min(wanted, 0.999))))
    sentences = [
        f"For a sensitivity of {100 * wanted:g}%, an image counts as {positive} from a probability of {threshold:.3g}.",
        f"{where}, that gave a sensitivity of {sensitivity} and a specificity of {specificity}.",
    ]
    if len(rates := {site: each for site, each in zip(sites, found, strict=True) if each.images}) > 1:
        worst = min(rates, key=lambda site: rates[site].percent)
        sentences.append(f"It found fewest at {worst}: {rates[worst].hits:,} of {rates[worst].images:,}.")
    else:
        sentences.append("The same images set the threshold, so expect less.")
    if too_few := sensitivity.images < needed:
        sentences.append(
            f"Too few positives to trust this: there were {sensitivity.images:,}, and it takes {needed:,} or more."
        )
    return OperatingPoint(positive, wanted, threshold, sensitivity, specificity, too_few, " ".join(sentences))


def _first_bin(counts: np.ndarray, wanted: float) -> int:
    """The last bin from which on the wanted share lies."""
    return int(np.flatnonzero(counts[::-1].cumsum()[::-1] >= wanted * counts.sum() - 1e-9)[-1])
