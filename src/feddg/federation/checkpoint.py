"""A run's state on disk. What a round writes counts only once the round is committed."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from feddg.errors import FedDGError
from feddg.files import digest, read_json, write_json
from feddg.message import Message

_INDEX = "index.json"


class Checkpoint:
    """Named messages. The index names their files, and is replaced atomically, so a kill loses one round at most."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self.folder = folder
        self.device = device
        index: dict[str, Any] = (
            read_json(folder / _INDEX) if (folder / _INDEX).exists() else {"commits": 0, "files": {}, "progress": {}}
        )
        self._commits: int = index["commits"]
        self._files: dict[str, str] = index["files"]
        self.progress: dict[str, Any] = index["progress"]
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, name: str) -> Message:
        """Empty if nothing has that name."""
        if name not in self._files:
            return Message()
        try:
            return Message.read(self.folder / self._files[name], self.device)
        except (SafetensorError, FileNotFoundError) as error:
            raise FedDGError(
                f"the checkpoint in {self.folder} is damaged: delete it to start that run again"
            ) from error

    def put(self, name: str, message: Message) -> None:
        path = self.folder / f"{digest(name)[:16]}-{self._commits}.safetensors"
        try:
            path.write_bytes(message.to_bytes())
        except OSError as error:
            path.unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, str(path)) from error
        self._files[name] = path.name

    def commit(self, progress: dict[str, Any]) -> None:
        self._commits += 1
        self.progress = progress
        write_json(self.folder / _INDEX, {"commits": self._commits, "files": self._files, "progress": progress})
        for name in {path.name for path in self.folder.iterdir()} - {_INDEX, *self._files.values()}:
            (self.folder / name).unlink()
