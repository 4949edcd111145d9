"""Hashes of the code that a run uses, found by following imports."""

import ast
import inspect
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from feddg.config import Settings
from feddg.files import digest, file_digest

_PACKAGE = Path(__file__).parents[1]


def code_hash(settings: Settings) -> str:
    """Of all that a job may execute. Any edit changes it, so that no checkpoint outlives its code."""
    starts = [(_PACKAGE / file, _PACKAGE.parent) for file in ("pipeline/job.py", "data/images.py")]
    files = _imported([*starts, *_plugin_files(settings)])
    used = [file for file in files if settings.parts or file.parent != _PACKAGE / "parts"]
    return digest(sorted(file_digest(file) for file in used))[:16]


def method_version(settings: Settings) -> str:
    """Of the backbone's and the methods' own code, less comments and docstrings. A table cell has one version."""
    own = [
        file
        for file in _imported(_plugin_files(settings))
        if not file.is_relative_to(_PACKAGE) or (file.parent.name in ("methods", "models") and file.name != "base.py")
    ]
    return digest(sorted(map(_meaning, own)))[:8]


def _plugin_files(settings: Settings) -> list[tuple[Path, Path]]:
    """Each plugin's file, and the folder that its package is imported from."""
    found = []
    for name, kind in settings.plugin_types.items():
        for module in {kind.__module__, name.partition(":")[0] if ":" in name else kind.__module__}:
            file = Path(inspect.getfile(sys.modules[module]))
            found.append((file, file.parents[module.count(".") + (file.name == "__init__.py")]))
    return found


def _imported(starts: Iterable[tuple[Path, Path]]) -> set[Path]:
    """The files, with those that they import from feddg or from beside themselves."""
    seen: set[Path] = set()
    waiting = list(starts)
    while waiting:
        file, root = waiting.pop()
        if file in seen:
            continue
        seen.add(file)
        for level, module in _imports(file):
            top = module.partition(".")[0]
            home = _PACKAGE.parent if top == "feddg" and not level else root
            # Beside an installed package lie all the libraries, whose versions are in the key instead.
            if not level and top != "feddg" and root.name.endswith("-packages") and not file.is_relative_to(root / top):
                continue
            path = (file.parents[level - 1] if level else home).joinpath(*module.split("."))
            candidates = [path.with_suffix(".py")] + ([] if path.is_relative_to(_PACKAGE) else [path / "__init__.py"])
            waiting += [(candidate, home) for candidate in candidates if candidate.is_file()]
    return seen


@cache
def _imports(file: Path) -> list[tuple[int, str]]:
    imports = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = node.module or ""
            imports += [
                (node.level, name) for name in (base, *(f"{base}.{alias.name}" for alias in node.names)) if name
            ]
    return imports


@cache
def _meaning(file: Path) -> str:
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return digest(ast.unparse(tree))
