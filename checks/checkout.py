"""A copy of the checkout with nothing computed yet, and commands that run its code."""

import os
import shutil
import subprocess
from pathlib import Path

from feddg.errors import FedDGError


def copy_checkout(copy: Path) -> Path:
    listed = run_in(Path(), "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", quiet=True)
    for file in map(Path, listed.split("\0")):
        if file.is_file() and file.parts[0] not in ("reports", "dvc.lock"):
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy / file)
    run_in(copy, "git", "init", "--quiet")
    return copy


def run_in(folder: Path, *command: str, quiet: bool = False) -> str:
    # No work directory from outside, since finished runs there would be reused.
    environment = {key: value for key, value in os.environ.items() if key not in ("FEDDG_WORK", "FEDDG_SCHEDULER")}
    environment["PYTHONPATH"] = str(folder.absolute() / "src")
    done = subprocess.run(command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE if quiet else None)
    if done.returncode:
        raise FedDGError(f"`{' '.join(command)}` failed")
    return done.stdout or ""
