"""A trained model on disk, with all that is needed to use it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from feddg.config import Settings
from feddg.data.ingest import ingest
from feddg.data.scan import Found, Listing, image_files
from feddg.data.sources import open_data
from feddg.device import select_device
from feddg.errors import FedDGError, suggestion
from feddg.evaluation.metrics import score
from feddg.files import building, file_digest, read_versioned, work_directory, write_file, write_json
from feddg.methods.base import overrides
from feddg.models.inference import predict_logits
from feddg.options import validated
from feddg.parts.cache import frozen_weights
from feddg.pipeline.inputs import Inputs, image_sizes
from feddg.pipeline.job import WEIGHTS
from feddg.weights.hub import weights_digest

FORMAT = 1
DESCRIPTION = "model.json"
_MOST_EXPLAINED = 32

Images = str | Path | Iterable[str | Path]


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str
    # The softmax probability of `label`.
    confidence: float


def check_replaceable(folder: Path) -> None:
    if folder.exists() and not (folder / DESCRIPTION).is_file():
        raise FedDGError(f"{folder} exists and is not a feddg model: move it, or choose another folder for the output")


def write_bundle(folder: Path, settings: Settings, result: Mapping[str, Any], weights: Path, card: str) -> None:
    check_replaceable(folder)
    inference = _for_inference(settings)
    provenance = ("experiment", "dataset", "sources", "held_out", "seed", "settings", "notes", "versions", "commit")
    description = {
        "format": FORMAT,
        "classes": result["classes"],
        "model": inference.model_dump(mode="json", exclude_defaults=True),
        "parts_width": result["parts_width"],
        "preprocessing": {
            "decode": "upright by EXIF, 8-bit sRGB, transparency over white",
            "resize": "bilinear, to a square, without cropping",
            "sizes": sorted(image_sizes(inference)),
            "values": "0 to 1; the network normalises them itself",
        },
        "weights_sha256": file_digest(weights),
        "frozen_sha256": _frozen_digests(inference),
        "training": {key: result[key] for key in provenance},
    }
    with building(folder) as fresh:
        write_json(fresh / DESCRIPTION, description)
        write_file(fresh / WEIGHTS, weights.read_bytes())
        write_file(fresh / "README.md", card)


def load_bundle(path: str | Path) -> "Bundle":
    """`path` is a bundle's folder, or the output of `feddg run` if that has a final model or only one."""
    path = Path(path)
    for pattern in (DESCRIPTION, f"model/{DESCRIPTION}", f"models/*/{DESCRIPTION}"):
        found = sorted(file.parent for file in path.glob(pattern))
        if len(found) > 1:
            raise FedDGError(f"{path} holds several models. Name one: {', '.join(map(str, found))}")
        if found:
            return Bundle(found[0])
    raise FedDGError(f"{path} is not a feddg model: it is no folder with a {DESCRIPTION}")


class Bundle:
    def __init__(self, folder: Path) -> None:
        stored = read_versioned(folder / DESCRIPTION, "model", FORMAT)
        if lacking := {"classes", "model", "parts_width", "weights_sha256", "frozen_sha256"} - set(stored):
            raise FedDGError(f"{folder / DESCRIPTION} lacks {min(lacking)}")
        if file_digest(folder / WEIGHTS) != stored["weights_sha256"]:
            raise FedDGError(f"{folder / WEIGHTS} is damaged, or belongs to another model")
        self.classes: list[str] = stored["classes"]
        self._settings = validated(Settings, stored["model"])
        for name, found in _frozen_digests(self._settings).items():
            if found != stored["frozen_sha256"][name]:
                raise FedDGError(f"the weights of {name} here are not those that {folder} was trained with")
        self._device = select_device(self._settings.precision)
        self._model = self._settings.make_model(len(self.classes), stored["parts_width"], pretrained=False)
        self._model.load_state_dict(load_file(folder / WEIGHTS))
        self._model.to(self._device.where)

    def predict(self, images: Images, *, skip_unreadable: bool = False) -> list[Prediction]:
        """For files, and for the images at any depth in folders, in the order given."""
        listing = _unlabelled(images)
        with self._inputs(listing, skip_unreadable) as inputs:
            confidences, labels = self._logits(inputs).softmax(dim=1).max(dim=1)
            by_path = {
                item.path: Prediction(item.path, self.classes[label], confidence)
                for item, label, confidence in zip(
                    inputs.dataset.items, labels.tolist(), confidences.tolist(), strict=True
                )
            }
        return [by_path[found.path] for found in listing.images if found.path in by_path]

    def evaluate(self, data: str | Path, *, skip_unreadable: bool = False) -> dict[str, Any]:
        """Accuracy in percent on labelled images, of one site or several: in all, per class and per domain."""
        with TemporaryDirectory() as scratch:
            listing = open_data(Path(data), work_directory(Path(scratch)), one_site=True).listing
            if unknown := min({found.label for found in listing.images} - set(self.classes), default=None):
                raise FedDGError(f"the model has no class {unknown!r}{suggestion(unknown, self.classes)}")
            with self._inputs(listing, skip_unreadable) as inputs:
                predicted, items = self._logits(inputs).argmax(dim=1).tolist(), inputs.dataset.items
        labels = [self.classes.index(item.label) for item in items]
        hits: dict[str, list[bool]] = {}
        for item, label, guess in zip(items, labels, predicted, strict=True):
            hits.setdefault(item.domain, []).append(label == guess)
        scored = score(labels, predicted, len(self.classes))
        return scored | {
            "images": len(items),
            "per_class": dict(zip(self.classes, scored["per_class"], strict=True)),
            "per_domain": {domain: 100 * sum(each) / len(each) for domain, each in hits.items()},
            "skipped": inputs.dataset.skipped,
        }

    def explain(self, images: Images) -> Image.Image:
        """Grad-CAM for a CNN; masks and islands of agreement for a part-whole model. In order of path."""
        if self._settings.image_size == 0:
            raise FedDGError("this model reads one vector per image, so it has no map to draw")
        listing = _unlabelled(images)
        if len(listing.images) > _MOST_EXPLAINED:
            raise FedDGError(f"one figure holds {_MOST_EXPLAINED} images at most, and these are {len(listing.images)}")
        with self._inputs(listing, skip_unreadable=False) as inputs:
            (figure,) = inputs.figures(self._model, list(range(len(listing.images)))).values()
        return figure

    @contextmanager
    def _inputs(self, listing: Listing, skip_unreadable: bool) -> Iterator[Inputs]:
        """By the same way as training's images went."""
        with TemporaryDirectory() as scratch:
            sizes, folder = image_sizes(self._settings), Path(scratch, "images")
            dataset = ingest("the input", listing, sizes, folder, skip_unreadable=skip_unreadable)
            yield Inputs(dataset, self._settings, self._device, work_directory(Path(scratch)))

    def _logits(self, inputs: Inputs) -> Tensor:
        return predict_logits(self._model, inputs.examples(list(range(len(inputs.dataset.items)))), self._device)


def _for_inference(settings: Settings) -> Settings:
    """Without what only training needs, so that a bundle loads without a user's own loss, or without SAM."""
    adapters = tuple(name for name, kind in settings.method_types.items() if overrides(kind, "adapt"))
    return Settings(
        backbone=settings.backbone,
        components=adapters,
        options={name: values for name, values in settings.options.items() if name in (settings.backbone, *adapters)},
        image_size=settings.image_size,
        precision="fp32" if settings.precision == "fp32" else "auto",
        parts=settings.parts if settings.backbone_type.regions else None,
    )


def _frozen_digests(settings: Settings) -> dict[str, str]:
    return {name: weights_digest(name) for name in frozen_weights(settings.parts)} if settings.parts else {}


def _unlabelled(images: Images) -> Listing:
    paths: Sequence[Path] = [Path(images)] if isinstance(images, str | Path) else list(map(Path, images))
    if missing := next((path for path in paths if not path.exists()), None):
        raise FedDGError(f"{missing} does not exist")
    files = [file for path in paths for file in (image_files(path) if path.is_dir() else [path])]
    if not files:
        raise FedDGError(f"there are no images in {', '.join(map(str, paths)) or 'an empty list'}")
    return Listing([Found(file, str(file), "", "") for file in files])
