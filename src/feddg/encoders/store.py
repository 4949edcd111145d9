"""Where features are kept: one folder for all of a user's experiments, seeds and output folders."""

import os
from pathlib import Path

from feddg.files import digest
from feddg.meaning import definition_meaning
from feddg.parts.shards import Shards
from feddg.weights.hub import weights_digest

# The keys hold what these decide: the weights' hashes and the precision.
_KEYED_BY_VALUE = ("feddg.weights.hub", "feddg.device", "feddg.errors")


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "feddg")
    return Path(os.environ.get("FEDDG_CACHE") or usual).expanduser() / "features"


def code_of(*definitions: str) -> list[str]:
    return [definition_meaning(f"feddg.{name}", _KEYED_BY_VALUE)[:16] for name in definitions]


class Store(Shards):
    """One model's arrays of one kind. `keys` are all else that they depend on."""

    def __init__(self, kind: str, model: str, *keys: object) -> None:
        super().__init__(cache_folder() / f"{kind}-{digest(weights_digest(model), *keys)[:16]}", ("values",))

    def add(self, entries: dict) -> None:
        # Features tell much of their images, so they are for this user alone.
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        super().add(entries)
