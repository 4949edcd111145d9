"""Finds a method or a backbone by its file's name, or by import path."""

import importlib
import pkgutil
from typing import Any

from feddg.errors import FedDGError, suggestion


def load_plugin(package: str, attribute: str, name: str, base: type) -> Any:
    """`name` is a module of `package` that sets `attribute`, or `some.module:Class`."""
    module, _, member = name.partition(":")
    kind = attribute.lower()
    if member:
        try:
            plugin = getattr(importlib.import_module(module), member)
        except (ImportError, AttributeError, ValueError) as error:
            raise FedDGError(f"cannot import the {kind} {name}: {error}. Is its folder on PYTHONPATH?") from error
    elif name in _modules(package) and hasattr(found := importlib.import_module(f"{package}.{name}"), attribute):
        plugin = getattr(found, attribute)
    else:
        raise FedDGError(f"unknown {kind} {name!r}{suggestion(name, plugin_names(package, attribute))}")
    if not (isinstance(plugin, type) and issubclass(plugin, base)):
        raise FedDGError(f"the {kind} {name} is not a subclass of {base.__name__}")
    return plugin


def plugin_names(package: str, attribute: str) -> list[str]:
    return [name for name in _modules(package) if hasattr(importlib.import_module(f"{package}.{name}"), attribute)]


def _modules(package: str) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
