"""Brings a record of an earlier release to today's keys as it is read. Its file stays as it is."""

from contextlib import suppress

import numpy as np

from feddg.metrics.summary import Summary
from feddg.settings.params import Layer, merged

_BLURRED = "trained on crops that were resampled twice, and so a little blurred"
# Settings that earlier records lack, each with the value that those runs had in effect.
LATER_SETTINGS = {
    "keep_aspect": False,
    "select_by": "accuracy",
    "optimizer": {"warmup_rounds": 0, "keep_state": True},
    "augment": {"translate": False},
    "encoder": None,
    "split": {"independent": False},
    "clients": {"alone": False},
    "privacy": {
        "masking": False,
        "epsilon": None,
        "delta": 1e-5,
        "unit": "image",
        "noise_shares": 1,
        "validation": 0.1,
        "clip": 1.0,
        "sampling": 0.1,
    },
}


def upgraded(content: Layer) -> Layer:
    """Return a record's JSON with what later releases added. What is damaged stays, for validation to name."""
    content = dict(content)
    with suppress(KeyError, TypeError, ValueError, IndexError, ZeroDivisionError):
        settings = content["settings"]
        later: Layer = {"options": {"ridge": {"balanced": None}}} if settings["aggregator"] == "ridge" else {}
        if settings.get("encoder"):
            later["encoder"] = {"depths": []}
        # The record's own keys come first too, so that they keep their order.
        content["settings"] = merged([settings, LATER_SETTINGS, later, settings])
        if content["format"] < 3 and settings["augment"]["crop"] < 1 and settings["image_size"]:
            content["notes"] = list(dict.fromkeys([*content["notes"], _BLURRED]))
        if content["format"] == 1:
            # It holds the accuracy alone.
            bare = Summary(np.array(content["selected"]["confusion"]), np.zeros(0), np.zeros(0), np.zeros(0))
            content["selected"] = bare.counted_metrics() | content["selected"]
    return content
