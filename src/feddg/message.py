"""All that a client and the server share: named tensors and JSON metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor


@dataclass
class Message:
    """Also the form of a client's or the server's state, so that both can be saved."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)

    def put(self, group: str, tensors: Mapping[str, Tensor]) -> None:
        """Store copies of `tensors` under `group`."""
        self.tensors.update({f"{group}/{name}": tensor.detach().clone() for name, tensor in tensors.items()})

    def get(self, group: str) -> dict[str, Tensor]:
        """The tensors of a group; none if it is absent."""
        prefix = f"{group}/"
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def size(self) -> int:
        """Bytes of the tensors, their names and the metadata, before any transport's framing."""
        return sum(len(name) + tensor.nbytes for name, tensor in self.tensors.items()) + len(json.dumps(self.meta))

    def to_bytes(self) -> bytes:
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        return save(tensors, {"meta": json.dumps(self.meta)})

    @classmethod
    def read(cls, path: Path, device: str = "cpu") -> "Message":
        with safe_open(path, "pt", device=device) as file:
            names = file.keys()
            return cls({name: file.get_tensor(name).clone() for name in names}, json.loads(file.metadata()["meta"]))
