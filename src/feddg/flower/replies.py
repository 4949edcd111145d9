"""Checks a site's reply before any method folds it in."""

import json
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, StrictStr
from torch import Tensor

from feddg.errors import FedDGError
from feddg.federation.client import SHARE, SUMMARY
from feddg.federation.roles import Roles
from feddg.message import TERMS, Message
from feddg.methods.base import TRAIN, VALIDATE, WEIGHTS, kind_of
from feddg.options import Options, validated
from feddg.scores import Summary

# No count of images or steps and no weight comes near the first, and no sum of them near the second.
_LARGEST, _LARGEST_TERM = 1e9, 1e18
_MOST_META_BYTES = 16 << 20
_SHARE = f"{TERMS}/{SHARE}/{WEIGHTS}"
_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
_TYPES |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}


class Greeting(Options):
    # A hash of the site's images.
    data: StrictStr
    parts_width: NonNegativeInt
    hardware: dict[str, str | int]
    # Counts of images and of warnings.
    validation: NonNegativeInt
    skipped: NonNegativeInt
    warnings: NonNegativeInt


def greeting_flaw(reply: Message) -> str | None:
    try:
        greeting = validated(Greeting, reply.meta)
    except FedDGError:
        return "it is no greeting"
    if max(greeting.parts_width, greeting.skipped) > 1e6 or not {"device", "precision"} <= greeting.hardware.keys():
        return "it is no greeting"
    return None


class Inspector:
    """Of one exchange's replies. A shape that the model does not give must be that of the earlier ones."""

    def __init__(self, exchange: str, roles: Roles, classes: int) -> None:
        self._kind, self._roles = kind_of(exchange), roles
        self._needed = _needed_terms(self._kind, classes)
        self._earlier: dict[str, tuple[str, tuple[int, ...], torch.dtype]] = {}

    def flaw(self, site: str, reply: Message) -> str | None:
        wrong = _meta_flaw(reply) or self._layout_flaw(reply) or self._value_flaw(reply)
        if not wrong:
            self._earlier |= {name: (site, tuple(each.shape), each.dtype) for name, each in reply.tensors.items()}
        return wrong

    def _layout_flaw(self, reply: Message) -> str | None:
        if lacking := self._needed.keys() - reply.tensors.keys():
            return f"it lacks {min(lacking)}"
        for name, tensor in reply.tensors.items():
            shape, inner = tuple(tensor.shape), name.removeprefix(f"{TERMS}/")
            other, usual, dtype = self._earlier.get(name, ("", shape, tensor.dtype))
            if (expected := self._needed.get(name, self._roles.shapes.get(inner.partition("/")[2]))) is not None:
                if shape != expected:
                    return f"its {inner} has the shape {shape}, not {expected}"
            # A method's own tensor may have a row for each of the site's images, unless it is a term of a sum.
            elif shape != (usual if inner != name else (*shape[:1], *usual[1:])):
                return f"its {inner} has the shape {shape}, and that of {other} has {usual}"
            if tensor.dtype not in _TYPES or tensor.dtype != dtype:
                return f"its {inner} is of {tensor.dtype}" + f", and that of {other} is of {dtype}" * bool(other)
        if self._kind != TRAIN:
            return None
        sent = reply.get(WEIGHTS).keys() | reply.get(f"{TERMS}/{WEIGHTS}").keys()
        odd = (sent | self._roles.frozen.keys()) ^ self._roles.shapes.keys()
        return f"its weights and the model's differ in {min(odd)}" if odd else None

    def _value_flaw(self, reply: Message) -> str | None:
        share = float(reply.tensors[_SHARE]) if self._kind == TRAIN else 1
        if not 0 <= share <= _LARGEST:
            return f"its weight in the mean is {share:g}"
        for name, tensor in reply.tensors.items():
            inner, (least, most) = name.removeprefix(f"{TERMS}/"), _extremes(tensor)
            if not np.isfinite([least, most]).all():
                return f"its {inner} holds NaN or infinity"
            limit = _LARGEST * max(share, 1) if inner.startswith(f"{WEIGHTS}/") else _LARGEST_TERM
            if inner.startswith(f"{SUMMARY}/") and not tensor.is_floating_point():
                if least < 0 or tensor.sum() > _LARGEST * len(tensor):
                    return f"its {inner} holds counts from {least:g} to {most:g}"
            elif max(-least, most) > limit:
                return f"its {inner} holds {max(least, most, key=abs):g}"
        return _training_flaw(reply.meta) if self._kind == TRAIN else None


def _training_flaw(meta: dict[str, Any]) -> str | None:
    for key in ("images", "steps", "loss"):
        value = meta.get(key)
        if not isinstance(value, int | float) or not (-_LARGEST_TERM if key == "loss" else 1) <= value <= _LARGEST:
            return f"its {key} is {value!r}"
    losses = meta.get("first_losses")
    is_list = isinstance(losses, list) and all(isinstance(each, float) for each in losses)
    return None if is_list else f"its first_losses is {losses!r}"


def _meta_flaw(reply: Message) -> str | None:
    try:
        size = len(json.dumps(reply.meta, allow_nan=False))
    except ValueError:
        return "its metadata holds NaN or infinity"
    return f"its metadata holds {size / 1e6:.0f} MB" if size > _MOST_META_BYTES else None


def _extremes(tensor: Tensor) -> tuple[float, float]:
    """Both are NaN if any value is."""
    return (float(tensor.min()), float(tensor.max())) if tensor.numel() else (0, 0)


def _needed_terms(kind: str, classes: int) -> dict[str, tuple[int, ...]]:
    if kind == VALIDATE:
        empty = Summary.of(np.zeros((0, classes)), [])
        return {f"{TERMS}/{SUMMARY}/{name}": array.shape for name, array in vars(empty).items()}
    return {_SHARE: ()} if kind == TRAIN else {}
