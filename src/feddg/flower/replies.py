"""Checks a site's reply before any method folds it in."""

import json
from collections.abc import Mapping

from torch import Tensor

from feddg.message import Message
from feddg.methods.base import TRAIN, VALIDATE

_NEEDED = {TRAIN: ("images", "steps", "loss"), VALIDATE: ("images", "correct", "loss")}


def flaw(reply: Message, exchange: str, model: Mapping[str, Tensor], earlier: dict[str, tuple[int, ...]]) -> str | None:
    """What is wrong with it, if anything. `earlier` gathers the shapes in this exchange's other replies."""
    kind = exchange.partition(":")[0]
    try:
        json.dumps(reply.meta, allow_nan=False)
    except ValueError:
        return "its metadata holds NaN or infinity"
    for key in _NEEDED.get(kind, ()):
        if not isinstance(reply.meta.get(key), int | float) or (key != "loss" and reply.meta[key] < (kind == TRAIN)):
            return f"its {key} is {reply.meta.get(key)!r}"
    if kind == TRAIN and (odd := set(reply.get("weights")) ^ set(model)):
        return f"its weights and the model's differ in {min(odd)}"
    for name, tensor in reply.tensors.items():
        shape, like = tuple(tensor.shape), model.get(name.partition("/")[2])
        # A method's own tensor may have a row for each of the site's images.
        expected = (*shape[:1], *earlier.get(name, shape)[1:]) if like is None else tuple(like.shape)
        if shape != expected:
            return f"its {name} has the shape {shape}, not {expected}"
        if not tensor.isfinite().all():
            return f"its {name} holds NaN or infinity"
    earlier |= {name: tuple(tensor.shape) for name, tensor in reply.tensors.items()}
    return None
