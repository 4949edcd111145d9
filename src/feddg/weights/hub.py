"""Finds a model's safetensors file, in FEDDG_WEIGHTS or on Hugging Face."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from feddg.errors import FedDGError
from feddg.files import file_digest

PINNED = {
    "microsoft/resnet-18": "65a5785d9156231087c481e0c7dd33a5ff6f7e3e",
    "facebook/sam-vit-base": "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}
SAM_WEIGHTS = {"vit_b": "facebook/sam-vit-base", "vit_l": "facebook/sam-vit-large", "vit_h": "facebook/sam-vit-huge"}
FILE_NAME = "model.safetensors"


def repository(name: str) -> str:
    """`owner/model` of a name that may end in `@revision`."""
    return name.partition("@")[0]


def weights_file(name: str) -> Path:
    """`name` is a model on the hub, or the path of a safetensors file."""
    if name.endswith(".safetensors"):
        if not (path := Path(name).expanduser()).is_file():
            raise FedDGError(f"the weights file {name} does not exist")
        return path
    folder = os.environ.get("FEDDG_WEIGHTS")
    if folder and (local := Path(folder, repository(name), FILE_NAME).expanduser()).is_file():
        return local
    return _download(name)


def weights_digest(name: str) -> str:
    path = weights_file(name)
    return _digest(path, path.stat().st_mtime_ns)


def parameter_count(name: str) -> int:
    with safe_open(weights_file(name), "pt") as file:
        names = file.keys()
        return sum(math.prod(file.get_slice(tensor).get_shape()) for tensor in names)


def read_weights(name: str, renames: Sequence[tuple[str, str]] = ()) -> dict[str, Tensor]:
    """The model's tensors, with each (pattern, replacement) applied in turn to their names."""
    path = weights_file(name)
    try:
        tensors = load_file(path)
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
            f"cannot download the weights of {model} from Hugging Face ({type(error).__name__}). "
            f"To use a local copy, save it as DIR/{model}/{FILE_NAME} and set FEDDG_WEIGHTS=DIR"
        ) from error
