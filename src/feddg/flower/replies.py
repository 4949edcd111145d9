"""Checks a site's reply before any method folds it in."""

import json

import numpy as np

from feddg.federation.client import SHARE, SUMMARY
from feddg.federation.roles import Roles
from feddg.message import TERMS, Message
from feddg.methods.base import TRAIN, VALIDATE, WEIGHTS, kind_of
from feddg.scores import Summary

Shapes = dict[str, tuple[int, ...]]


def flaw(reply: Message, exchange: str, roles: Roles, classes: int, earlier: Shapes) -> str | None:
    """What is wrong with it, if anything. `earlier` gathers the shapes in this exchange's other replies."""
    try:
        json.dumps(reply.meta, allow_nan=False)
    except ValueError:
        return "its metadata holds NaN or infinity"
    needed = _needed_terms(kind_of(exchange), classes)
    if lacking := needed.keys() - reply.tensors.keys():
        return f"it lacks {min(lacking)}"
    for name, tensor in reply.tensors.items():
        shape, inner = tuple(tensor.shape), name.removeprefix(f"{TERMS}/")
        other = earlier.get(name, shape)
        # A method's own tensor may have a row for each of the site's images, unless it is a term of a sum.
        usual = other if inner != name else (*shape[:1], *other[1:])
        if shape != (expected := needed.get(name, roles.shapes.get(inner.partition("/")[2], usual))):
            return f"its {inner} has the shape {shape}, not {expected}"
        if not tensor.isfinite().all():
            return f"its {inner} holds NaN or infinity"
    if kind_of(exchange) == TRAIN and (wrong := _training_flaw(reply, roles)):
        return wrong
    earlier |= {name: tuple(tensor.shape) for name, tensor in reply.tensors.items()}
    return None


def _needed_terms(kind: str, classes: int) -> Shapes:
    if kind == VALIDATE:
        empty = Summary.of(np.zeros((0, classes)), [])
        return {f"{TERMS}/{SUMMARY}/{name}": array.shape for name, array in vars(empty).items()}
    return {f"{TERMS}/{SHARE}/{WEIGHTS}": ()} if kind == TRAIN else {}


def _training_flaw(reply: Message, roles: Roles) -> str | None:
    for key in ("images", "steps", "loss"):
        if not isinstance(reply.meta.get(key), int | float) or (key != "loss" and reply.meta[key] < 1):
            return f"its {key} is {reply.meta.get(key)!r}"
    if (share := float(reply.tensors[f"{TERMS}/{SHARE}/{WEIGHTS}"])) < 0:
        return f"its weight in the mean is {share}"
    sent = reply.get(WEIGHTS).keys() | reply.get(f"{TERMS}/{WEIGHTS}").keys()
    odd = (sent | roles.frozen.keys()) ^ roles.shapes.keys()
    return f"its weights and the model's differ in {min(odd)}" if odd else None
