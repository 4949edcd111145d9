"""Models that only transformers can build. It reads safetensors alone, and never runs a repository's own code."""

import os
from typing import Any

from feddg.errors import FedDGError
from feddg.weights.hub import PINNED, local_folder, weights_file


def from_hub(kind: str, name: str) -> Any:
    """`kind` is one of transformers' auto classes, such as AutoModel."""
    # This also gives the message for a name that the hub refuses.
    weights_file(name)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, _, revision = name.partition("@")
    arguments: dict[str, Any] = {"revision": revision or PINNED.get(model), "trust_remote_code": False}
    if kind == "AutoModel":
        arguments |= {"use_safetensors": True, "use_kernels": False, "dtype": "float32"}
    try:
        return getattr(transformers, kind).from_pretrained(local_folder(name) or model, **arguments)
    except (OSError, ValueError) as error:
        raise FedDGError(f"transformers cannot load {name}: {str(error).splitlines()[0]}") from error
