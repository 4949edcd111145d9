"""The versions and the commit that a result came from."""

import platform
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "lion-pytorch")


@cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: metadata.version(name) for name in _LIBRARIES}}


@cache
def commit() -> str:
    """With `+edits` if the package differs from it. Outside a checkout, the installed release."""
    if _git("ls-files", "__init__.py"):
        return _git("rev-parse", "--short=12", "HEAD") + ("+edits" if _git("status", "--porcelain", ".") else "")
    return f"feddg {metadata.version('feddg')}"


def _git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    except FileNotFoundError:
        return ""
    return done.stdout.strip()
