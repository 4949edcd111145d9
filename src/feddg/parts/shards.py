"""A folder of immutable, memory-mapped shards, each named by the hash of its bytes."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from feddg.files import file_digest, write_file
from feddg.progress import say

Entry = dict[str, np.ndarray]


class Shards:
    """Entries of named arrays, by key. Several processes may add to one folder at once."""

    def __init__(self, folder: Path, fields: tuple[str, ...], also: Sequence[Path] = ()) -> None:
        """Entries in the folders `also` are read too."""
        self.folder = folder
        self.fields = fields
        self._shard_of: dict[str, Path] = {}
        for shard in sorted(shard for each in (folder, *also) for shard in each.glob("*.safetensors")):
            if file_digest(shard) != shard.stem:
                say(f"The parts shard {shard} is damaged. Its images will be computed again.")
                shard.unlink(missing_ok=True)
                continue
            with safe_open(shard, "np") as file:
                names = file.keys()
            self._shard_of.update({name.partition("/")[0]: shard for name in names})

    def __contains__(self, key: str) -> bool:
        return key in self._shard_of

    def __getitem__(self, key: str) -> Entry:
        with safe_open(self._shard_of[key], "np") as file:
            return {field: file.get_tensor(f"{key}/{field}") for field in self.fields}

    def add(self, entries: dict[str, Entry]) -> None:
        if not entries:
            return
        content = save(
            {f"{key}/{field}": np.ascontiguousarray(entries[key][field]) for key in entries for field in self.fields}
        )
        shard = self.folder / f"{hashlib.sha256(content).hexdigest()}.safetensors"
        write_file(shard, content)
        self._shard_of.update(dict.fromkeys(entries, shard))
