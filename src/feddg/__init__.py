"""Federated domain generalization. The names here are the public API; docs/api.md describes them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feddg.data.examples import Batch
    from feddg.errors import FedDGError
    from feddg.methods.base import Method, Pass, Round
    from feddg.options import Options
    from feddg.pipeline.bundle import load_bundle
    from feddg.pipeline.run import run

__all__ = ["Batch", "FedDGError", "Method", "Options", "Pass", "Round", "load_bundle", "run"]

_HOMES = {
    "Batch": "data.examples",
    "FedDGError": "errors",
    "Method": "methods.base",
    "Options": "options",
    "Pass": "methods.base",
    "Round": "methods.base",
    "load_bundle": "pipeline.bundle",
    "run": "pipeline.run",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, since torch takes seconds."""
    if name not in _HOMES:
        raise AttributeError(f"module 'feddg' has no attribute {name!r}")
    return getattr(importlib.import_module(f"feddg.{_HOMES[name]}"), name)
