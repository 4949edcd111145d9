"""Calibrates a finished run's model on the runs that left its sites out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feddg.evaluation.calibration import Calibration, Scored, calibration_errors, fit_temperature, from_histograms
from feddg.scores import Summary

Result = Mapping[str, Any]


def calibrate(
    result: Result, runs: Sequence[Result], validation: np.ndarray | None
) -> tuple[Calibration, np.ndarray | None]:
    """With the calibrated scores' histograms, [sites, classes, 2, bins]. `validation` is the model's own."""
    left_out = _left_out(result, runs)
    if not left_out:
        if validation is None:
            return Calibration(), None
        images = int(validation[0].sum())
        return Calibration(basis="source validation", sites=["all"], images=images), validation[None]
    summaries = [Summary.from_json(run["summary"]) for run in left_out.values()]
    facts: dict[str, Any] = {"sites": list(left_out), "images": sum(summary.images for summary in summaries)}
    if all("logits" in run["images"] for run in left_out.values()):
        facts["basis"], sites = "left-out images", [_scored(run) for run in left_out.values()]
    elif len(result["classes"]) == 2:
        facts["basis"], sites = "left-out summaries", [from_histograms(summary.histograms) for summary in summaries]
    else:
        return Calibration(basis="left-out summaries", **facts), np.stack([each.histograms for each in summaries])
    if len(sites) > 1:
        facts["ece_before"], facts["ece_after"] = calibration_errors(sites)
    temperature = fit_temperature(sites)
    histograms = np.stack([Summary.of(logits / temperature, labels).histograms for logits, labels in sites])
    return Calibration(temperature=temperature, **facts), histograms


def _left_out(result: Result, runs: Sequence[Result]) -> dict[str, Result]:
    """One for each site, of the model's own seed if there is one. None has met a site that the model has not."""
    usable = [
        run
        for run in runs
        if run["settings"] == result["settings"] and {run["held_out"], *run["sources"]} <= set(result["sources"])
    ]
    chosen = {run["held_out"]: run for run in sorted(usable, key=lambda run: run["seed"] == result["seed"])}
    return dict(sorted(chosen.items()))


def _scored(run: Result) -> Scored:
    numbers = {name: number for number, name in enumerate(run["classes"])}
    return np.array(run["images"]["logits"], float), np.array([numbers[label] for label in run["images"]["label"]])
