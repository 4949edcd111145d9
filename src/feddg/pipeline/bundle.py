"""A bundle's files: a trained model on disk, with all that is needed to use it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from safetensors.torch import load_file
from torch import Tensor

from feddg.config import Settings
from feddg.data.images import DECODING, describe_decoding
from feddg.errors import FedDGError
from feddg.files import building, file_digest, read_versioned, write_file, write_json
from feddg.message import tensor_bytes
from feddg.methods.base import overrides
from feddg.models.base import Backbone
from feddg.options import validated
from feddg.parts.cache import FORMAT as PARTS_FORMAT
from feddg.parts.cache import frozen_weights
from feddg.pipeline.inputs import image_sizes
from feddg.pipeline.job import WEIGHTS, Finished
from feddg.stored import Stored, checked
from feddg.weights.hub import weights_digest

FORMAT = 2
DESCRIPTION = "model.json"
_PICTURES = "pictures.txt"
_PROVENANCE = ("experiment", "dataset", "sources", "held_out", "seed", "settings", "notes", "warnings", "versions")


class TimmNames(Stored):
    model: str
    classifier: str

    def renames(self, names: Mapping[str, Any]) -> dict[str, str]:
        """From a backbone's names to timm's."""
        return {name: name.removeprefix("body.") for name in names} | {
            f"head.{field}": f"{self.classifier}.{field}" for field in ("weight", "bias")
        }


class Description(Stored):
    """The defaults are what format 1 means."""

    classes: list[str] = Field(min_length=1)
    model: dict[str, Any]
    parts_width: int = Field(ge=0, le=1_000_000)
    weights_sha256: str
    frozen_sha256: dict[str, str]
    decoding: int = Field(1, ge=1, le=DECODING)
    parts_version: int = 1
    timm: TimmNames | None = None


@dataclass(frozen=True)
class Contents:
    description: Description
    settings: Settings
    model: Backbone
    pictures: frozenset[str]


def write_bundle(folder: Path, settings: Settings, done: Finished, card: str) -> None:
    result, inference, weights = done.result, _for_inference(settings), load_file(done.folder / WEIGHTS)
    timm = _timm_names(inference, weights, len(result["classes"]))
    names = timm.renames(weights) if timm else {}
    with building(folder) as fresh:
        write_file(fresh / WEIGHTS, tensor_bytes({names.get(name, name): each for name, each in weights.items()}))
        description = {
            "format": FORMAT,
            "classes": result["classes"],
            "model": inference.model_dump(mode="json", exclude_defaults=True),
            "timm": timm and timm.model_dump(),
            "parts_width": result["parts_width"],
            "parts_version": PARTS_FORMAT,
            "decoding": result["decoding"],
            "preprocessing": {
                "decode": describe_decoding(result["decoding"]),
                "resize": "bilinear, to a square, without cropping",
                "sizes": sorted(image_sizes(inference)),
                "values": "0 to 1; the network normalises them itself",
            },
            "weights_sha256": file_digest(fresh / WEIGHTS),
            "frozen_sha256": _frozen_digests(inference),
            "training": {key: result[key] for key in (*_PROVENANCE, "commit")},
        }
        write_json(fresh / DESCRIPTION, description)
        write_file(fresh / "README.md", card)
        if done.pictures:
            write_file(fresh / _PICTURES, "".join(f"{picture}\n" for picture in done.pictures))


def read_bundle(folder: Path) -> Contents:
    file = folder / DESCRIPTION
    stored = checked(Description, read_versioned(file, "model", FORMAT), file)
    if not (folder / WEIGHTS).is_file() or file_digest(folder / WEIGHTS) != stored.weights_sha256:
        raise FedDGError(f"{folder / WEIGHTS} is damaged or missing, or belongs to another model")
    try:
        settings = validated(Settings, stored.model)
        backbone = settings.backbone_type
    except FedDGError as error:
        raise FedDGError(f"{file}: {error}") from error
    has_parts = settings.parts is not None and settings.parts.regions in backbone.regions
    if has_parts != bool(backbone.regions) or settings.image_size < 16 * (backbone.image_size is None):
        raise FedDGError(f"{file} is damaged: its parts or image_size do not fit its backbone")
    if backbone.image_size not in (None, settings.image_size):
        raise FedDGError(f"{file} is damaged: its image_size is not that of its backbone")
    for name, found in _frozen_digests(settings).items():
        if found != stored.frozen_sha256.get(name):
            raise FedDGError(f"the weights of {name} here are not those that {folder} was trained with")
    model = settings.make_model(len(stored.classes), stored.parts_width, pretrained=False)
    names = {new: own for own, new in stored.timm.renames(model.state_dict()).items()} if stored.timm else {}
    try:
        model.load_state_dict({names.get(name, name): each for name, each in load_file(folder / WEIGHTS).items()})
    except RuntimeError as error:
        raise FedDGError(
            f"{file} does not describe the weights beside it: were its classes or model changed?"
        ) from error
    pictures = (folder / _PICTURES).read_bytes().decode(errors="replace") if (folder / _PICTURES).exists() else ""
    return Contents(stored, settings, model, frozenset(pictures.split()))


def _for_inference(settings: Settings) -> Settings:
    """Without what only training needs, so that a bundle loads without a user's own loss, or without SAM."""
    adapters = tuple(name for name, kind in settings.method_types.items() if overrides(kind, "adapt"))
    return Settings(
        backbone=settings.backbone,
        components=adapters,
        options={name: each for name, each in settings.options.items() if name in (settings.backbone_key, *adapters)},
        image_size=settings.image_size,
        precision="fp32" if settings.precision == "fp32" else "auto",
        parts=settings.parts if settings.backbone_type.regions else None,
    )


def _timm_names(settings: Settings, weights: Mapping[str, Tensor], classes: int) -> TimmNames | None:
    """None unless timm's model takes exactly these tensors, which it does not once a method has added its own."""
    if (architecture := settings.backbone_type.timm_model(settings.backbone_options)) is None:
        return None
    import timm

    with torch.device("meta"):
        theirs: Any = timm.create_model(architecture, num_classes=classes)
    names = TimmNames(model=architecture, classifier=str(theirs.pretrained_cfg["classifier"]))
    ours = {new: weights[own].shape for own, new in names.renames(weights).items()}
    return names if ours == {name: tensor.shape for name, tensor in theirs.state_dict().items()} else None


def _frozen_digests(settings: Settings) -> dict[str, str]:
    return {name: weights_digest(name) for name in frozen_weights(settings.parts)} if settings.parts else {}
