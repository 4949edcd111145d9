"""Finds and reads pretrained weights, in FEDDG_WEIGHTS or on Hugging Face."""

import errno
import math
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from feddg.core.files import file_digest
from feddg.errors import FedDGError

PINNED = {
    "microsoft/resnet-18": "65a5785d9156231087c481e0c7dd33a5ff6f7e3e",
    "facebook/sam-vit-base": "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
    "facebook/sam-vit-large": "6851e0441005b0fb96f2cc4dfac472f3d1b14af1",
    "facebook/sam-vit-huge": "87aecf0df4ce6b30cd7de76e87673c49644bdf67",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/convnext_tiny.fb_in22k": "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
    "timm/mobilenetv1_100.ra4_e3600_r224_in1k": "6e88b523abded44469eafcd52f7832d5e0300b1b",
}
SAM_WEIGHTS = {"vit_b": "facebook/sam-vit-base", "vit_l": "facebook/sam-vit-large", "vit_h": "facebook/sam-vit-huge"}
FILE_NAME = "model.safetensors"
TEXT_TOWER = "text_model."
_APACHE = ("microsoft/resnet-18", "facebook/dinov2-", "facebook/sam-vit-", "google/siglip-", "google/siglip2-")


def repository(name: str) -> str:
    """Return `owner/model` of a name that may end in `@revision`."""
    return name.partition("@")[0]


def weights_file(name: str) -> Path:
    """Return the file of a model on the hub, which is downloaded if need be. `name` may also be a file's path."""
    if name.endswith(".safetensors"):
        if not (path := Path(name).expanduser()).is_file():
            raise FedDGError(f"the weights file {name} does not exist")
        return path
    folder = local_folder(name)
    return folder / FILE_NAME if folder else _download(name)


def local_folder(name: str) -> Path | None:
    """Return the model's folder in FEDDG_WEIGHTS, if it has one."""
    root = os.environ.get("FEDDG_WEIGHTS")
    folder = Path(root or "", repository(name)).expanduser()
    return folder if root and (folder / FILE_NAME).is_file() else None


def weights_digest(name: str) -> str:
    path = weights_file(name)
    return _digest(path, path.stat().st_mtime_ns)


def parameter_names(name: str) -> list[str]:
    with safe_open(weights_file(name), "pt") as file:
        return list(file.keys())


def parameter_count(name: str) -> int:
    """Count the parameters, without any text tower, which no image passes through."""
    with safe_open(weights_file(name), "pt") as file:
        names = [tensor for tensor in parameter_names(name) if not tensor.startswith(TEXT_TOWER)]
        return sum(math.prod(file.get_slice(tensor).get_shape()) for tensor in names)


def read_weights(name: str, renames: Sequence[tuple[str, str]] = (), prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors under `prefix`, with each (pattern, replacement) applied in turn to their names."""
    path = weights_file(name)
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            tensors = {key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)}
    except SafetensorError as error:
        raise FedDGError(f"the weights of {name} in {path} are damaged or not safetensors: {error}") from error
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    return tensors


def load_strictly(network: nn.Module, tensors: Mapping[str, Tensor], name: str, *, assign: bool = False) -> None:
    try:
        network.load_state_dict(tensors, assign=assign)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise FedDGError(f"the weights of {name} do not fit its architecture: {cause}") from error


def licence(name: str) -> str | None:
    """Return the licence that the model's publisher states, or None if feddg does not know it."""
    model = repository(name)
    if model.startswith(_APACHE):
        return "apache-2.0"
    if not model.startswith("timm/"):
        return None
    import timm

    config = timm.get_pretrained_cfg(model.removeprefix("timm/"), allow_unregistered=True)
    return config.license if config else None


def from_hub(kind: str, name: str) -> Any:
    """Load by one of transformers' auto classes, such as AutoModel, from safetensors and with no remote code."""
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


@cache
def _digest(path: Path, modified: int) -> str:
    return file_digest(path)


@cache
def _download(name: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    model, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(model, FILE_NAME, revision=revision or PINNED.get(model)))
    except Exception as error:  # The hub passes on its HTTP client's errors, whose types vary by version.
        raise FedDGError(
            f"cannot download the weights of {model} from Hugging Face: {_cause(error)}. "
            f"To use a local copy, save it as DIR/{model}/{FILE_NAME} and set FEDDG_WEIGHTS=DIR"
        ) from error


def _cause(error: BaseException) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and they are not in its cache"
    # The hub wraps the server's answer in errors of its own.
    while not (status := getattr(getattr(error, "response", None), "status_code", None)) and error.__cause__:
        error = error.__cause__
    if status == 429:
        return "it is limiting requests (429). Try again in a few minutes, or set HF_TOKEN for a higher limit"
    if status in (401, 403):
        return f"access is refused ({status}). Check the name, and set HF_TOKEN if the model is private or gated"
    if status == 404:
        return f"it has no such model, revision or {FILE_NAME} (404)"
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"there is no space left in {constants.HF_HUB_CACHE}"
    return f"{constants.ENDPOINT} answered {status}" if status else f"{type(error).__name__} from {constants.ENDPOINT}"
