"""All that a client and the server share: named tensors and JSON metadata."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from feddg.errors import FedDGError

# The group that holds the terms of sums.
TERMS = "sum"
_META = "meta"
_HASH_BYTES = 32


class Damaged(FedDGError):
    """A saved message is not what was written."""


@dataclass
class Message:
    """Also the form of a client's or the server's state, so that both can be saved."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)

    def put(self, group: str, tensors: Mapping[str, Tensor]) -> None:
        """Store copies of `tensors` under `group`."""
        self.tensors.update({f"{group}/{name}": tensor.detach().clone() for name, tensor in tensors.items()})

    def put_terms(self, group: str, tensors: Mapping[str, Tensor]) -> None:
        """In a reply: terms of a sum over the clients. Methods see only that sum, as `server.sums(group)`."""
        self.put(f"{TERMS}/{group}", tensors)

    def get(self, group: str) -> dict[str, Tensor]:
        """The tensors of a group; none if it is absent."""
        prefix = f"{group}/"
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def size(self) -> int:
        """Bytes of the tensors, their names and the metadata, before any transport's framing."""
        return sum(len(name) + tensor.nbytes for name, tensor in self.tensors.items()) + len(json.dumps(self.meta))


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """As a safetensors file."""
    return save({name: tensor.contiguous() for name, tensor in tensors.items()})


def saved(message: Message) -> bytes:
    """For `read_saved`: safetensors, and then their hash."""
    meta = torch.frombuffer(bytearray(json.dumps(message.meta).encode()), dtype=torch.uint8)
    content = tensor_bytes({f"/{name}": tensor for name, tensor in message.tensors.items()} | {_META: meta})
    return content + hashlib.sha256(content).digest()


def read_saved(path: Path, where: torch.device) -> Message:
    with path.open("rb") as file:
        return _checked(file.read(max(path.stat().st_size - _HASH_BYTES, 0)), file.read(), str(path), where)


def loaded(stored: bytes) -> Message:
    """From `saved`, on the processor."""
    return _checked(stored[:-_HASH_BYTES], stored[-_HASH_BYTES:], "a stored reply", torch.device("cpu"))


def _checked(content: bytes, hashed: bytes, name: str, where: torch.device) -> Message:
    if hashlib.sha256(content).digest() != hashed:
        raise Damaged(f"{name} is damaged")
    tensors = load(content)
    meta = json.loads(tensors.pop(_META).numpy().tobytes())
    return Message({key[1:]: tensors[key].to(where) for key in sorted(tensors)}, meta)
