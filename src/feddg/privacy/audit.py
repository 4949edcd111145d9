"""What a reply holds, by kind, and the site's log of all that left."""

import json
import os
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from feddg.message import TERMS, Message
from feddg.methods.base import NOISED, WEIGHTS
from feddg.privacy.masks import CHECK
from feddg.privacy.summing import MASKED

SINGLE = "single "
# Groups of terms that go by another name.
_KINDS = {"share": WEIGHTS, "training": WEIGHTS, "summary": "scores", NOISED: "noised sums"}


def kinds_of(reply: Message, *, alone: bool = False) -> dict[str, int]:
    """Bytes by kind of message. What is no term of a sum, or is a term of a sum of one `alone`, is `single`."""
    kinds: Counter[str] = Counter()
    for name, tensor in reply.tensors.items():
        inner = name.removeprefix(f"{TERMS}/")
        group = inner.partition("/")[0]
        if name != CHECK:
            kinds[SINGLE * (alone or inner == name) + _KINDS.get(group, group)] += tensor.nbytes
    if meta := {key: value for key, value in reply.meta.items() if key != MASKED}:
        kinds[f"{SINGLE}counts"] = len(json.dumps(meta))
    return dict(kinds)


def append(path: Path, entry: dict[str, Any]) -> None:
    """One line of JSON, which is on disk when this returns."""
    line = json.dumps({"time": datetime.now(UTC).isoformat(timespec="seconds"), **entry}) + "\n"
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        # A full disk may have cut the last line short.
        file.write(b"\n" * (file.read(1) not in (b"", b"\n")) + line.encode())
        file.flush()
        os.fsync(file.fileno())
