"""Hashes of what source code does, which comments, docstrings and layout do not change."""

import ast
from collections.abc import Collection
from functools import cache
from pathlib import Path

from feddg.files import digest

_SOURCE = Path(__file__).parents[1]


def file_meaning(file: Path) -> str:
    return _meaning(file.read_bytes())


@cache
def _meaning(source: bytes) -> str:
    return digest(ast.unparse(_without_docstrings(source)))


def definition_meaning(start: str, ignored: Collection[str] = ()) -> str:
    """Of `start`, as in "feddg.parts.embed.Encoder", and of all that it names in feddg, at any depth.

    Nothing is imported. `ignored` holds modules and definitions whose effect the caller hashes in another way.
    """
    sources: dict[str, str] = {}
    waiting = [start]
    while waiting:
        module, _, name = (path := waiting.pop()).rpartition(".")
        if path in sources or path in ignored or module in ignored:
            continue
        if _file(path).is_file():
            sources[path] = ""
            waiting += [f"{path}.{member}" for member in _top_level(_file(path))[0]]
            continue
        defined, imported = _top_level(_file(module))
        if name in defined:
            sources[path] = "\n".join(map(ast.unparse, defined[name]))
            used = {node.id for each in defined[name] for node in ast.walk(each) if isinstance(node, ast.Name)}
            waiting += [f"{module}.{each}" for each in used if each in defined or each in imported]
        else:
            # A library's name stands for it. feddg's own are followed.
            sources[path] = imported[name]
            waiting += [imported[name]] if imported[name].startswith("feddg.") else []
    return digest(sources)


def _file(module: str) -> Path:
    return _SOURCE.joinpath(*module.split(".")).with_suffix(".py")


@cache
def _top_level(file: Path) -> tuple[dict[str, list[ast.stmt]], dict[str, str]]:
    """By name: the statements that define it, and the full name of each import."""
    tree = _without_docstrings(file.read_bytes())
    defined: dict[str, list[ast.stmt]] = {}
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            defined.setdefault(statement.name, []).append(statement)
        else:
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            for name in {node.id for node in names if isinstance(node.ctx, ast.Store)}:
                defined.setdefault(name, []).append(statement)
    imported: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    return defined, imported


def _without_docstrings(source: bytes) -> ast.Module:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree
