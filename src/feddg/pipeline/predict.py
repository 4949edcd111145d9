"""Uses a bundle. Images stream through it by the same way as training's went."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feddg.cores import usable_cores
from feddg.data.examples import Batch
from feddg.data.images import from_memory, picture_hash, to_square
from feddg.data.ingest import in_manifest_order, read_images
from feddg.data.notes import Notes
from feddg.data.scan import Found, Listing, list_unlabelled
from feddg.data.sources import open_data
from feddg.device import select_device, upload
from feddg.errors import FedDGError, suggestion
from feddg.files import scratch_folder, work_directory
from feddg.parts.cache import PartsCache
from feddg.parts.options import IMAGE_SIZE
from feddg.pipeline.bundle import DESCRIPTION, read_bundle
from feddg.progress import say
from feddg.scores import Summary, log_probabilities

_BATCH = _MOST_EXPLAINED = 32

Paths = str | Path | Iterable[str | Path]
Picture = str | Path | Image.Image | np.ndarray
Pictures = Picture | Iterable[Picture]


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str
    # The softmax probability of `label`.
    confidence: float


def load_bundle(path: str | Path) -> "Bundle":
    """`path` is a bundle's folder, or the output of `feddg run` if that has a final model or only one."""
    path = Path(path)
    for pattern in (DESCRIPTION, f"model/{DESCRIPTION}", f"models/*/{DESCRIPTION}"):
        found = sorted(file.parent for file in path.glob(pattern))
        if len(found) > 1:
            raise FedDGError(f"{path} holds several models and no final one. Name one: {', '.join(map(str, found))}")
        if found:
            return Bundle(found[0])
    raise FedDGError(f"{path} is not a feddg model: it is no folder with a {DESCRIPTION}")


class Bundle:
    def __init__(self, folder: Path) -> None:
        contents = read_bundle(folder)
        stored, settings = contents.description, contents.settings
        self.classes: list[str] = stored.classes
        # The model of timm that `weights.safetensors` loads into, if there is one.
        self.timm_model: str | None = stored.timm.model if stored.timm else None
        self._size, self._decoding, self._pictures = settings.image_size, stored.decoding, contents.pictures
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        self._device = select_device(settings.precision)
        self._model = contents.model.to(self._device.where).eval()
        # Only the entries in FEDDG_WORK are read, and none is written.
        work = work_directory(folder / "no cache")
        self._parts = settings.parts and PartsCache(settings.parts, self._device, work, stored.parts_version)

    def predict(self, images: Paths, *, skip_unreadable: bool = False) -> list[Prediction]:
        """For files, and for the images at any depth in folders, in the order given."""
        paths = []

        def pictures() -> Iterator[Image.Image]:
            for found, image in self._read(_listed(images), skip_unreadable):
                paths.append(found.path)
                yield image

        rows = np.exp(log_probabilities(self._each(self._model, pictures())))
        return [
            Prediction(path, self.classes[row.argmax()], float(row.max()))
            for path, row in zip(paths, rows, strict=True)
        ]

    def probabilities(self, images: Pictures) -> np.ndarray:
        """float32 [N, classes]."""
        return np.exp(log_probabilities(self._each(self._model, self._opened(images)))).astype(np.float32)

    def features(self, images: Pictures) -> np.ndarray:
        """float32 [N, D]: the last feature map, pooled."""
        return self._each(lambda batch: self._model.pool(self._model.forward_features(batch)), self._opened(images))

    def evaluate(self, data: str | Path, *, skip_unreadable: bool = False) -> dict[str, Any]:
        """Scores in percent on labelled images, of one site or several: in all, per class and per domain."""
        notes, scored, seen = Notes(), [], []

        def images(listing: Listing) -> Iterator[Image.Image]:
            for found, image in self._read(in_manifest_order(listing), skip_unreadable, notes):
                scored.append(found)
                seen.extend([found.path] * (picture_hash(image) in self._pictures))
                yield image

        with scratch_folder() as scratch:
            listing = open_data(Path(data), work_directory(scratch), one_site=True).listing
            if unknown := min({found.label for found in listing.images} - set(self.classes), default=None):
                raise FedDGError(f"the model has no class {unknown!r}{suggestion(unknown, self.classes)}")
            logits = self._each(self._model, images(listing))
        labels = [self.classes.index(found.label) for found in scored]
        hits = defaultdict(list)
        for found, hit in zip(scored, (logits.argmax(axis=1) == labels).tolist(), strict=True):
            hits[found.domain].append(hit)
        flattered = (
            f"{len(seen)} of these {len(scored)} images trained or selected this model, so the scores flatter it"
        )
        leaks = [f"{flattered}: {', '.join(seen[:3])}{' ...' * (len(seen) > 3)}"] if seen else []
        _warn(leaks)
        scores = Summary.of(logits, labels).describe()
        return scores | {
            "images": len(scored),
            "per_class": dict(zip(self.classes, scores["per_class"], strict=True)),
            "per_domain": {domain: 100 * sum(each) / len(each) for domain, each in hits.items()},
            "skipped": notes.skipped,
            "warnings": [*notes.warnings(), *leaks],
        }

    def explain(self, images: Paths) -> Image.Image:
        """Grad-CAM for a CNN; masks and islands of agreement for a part-whole model. In order of path."""
        from feddg.evaluation.figures import draw_figures

        listing = in_manifest_order(_listed(images))
        if len(listing.images) > _MOST_EXPLAINED:
            raise FedDGError(f"one figure holds {_MOST_EXPLAINED} images at most, and these are {len(listing.images)}")
        (batch, squares), parts = next(self._batches(image for _, image in self._read(listing))), self._parts
        masks = [found for square in squares if parts and (found := parts.segment(square))]
        for figure in draw_figures(self._model, batch, masks, parts.options.level_order if parts else "area").values():
            return figure
        raise FedDGError("this model reads vectors or tokens, not a grid of features, so it has no map to draw")

    def _read(
        self, listing: Listing, skip_unreadable: bool = False, notes: Notes | None = None
    ) -> Iterator[tuple[Found, Image.Image]]:
        notes = notes or Notes()
        yield from read_images(listing, skip_unreadable=skip_unreadable, decoding=self._decoding, notes=notes)
        _warn(notes.warnings())

    def _opened(self, images: Pictures) -> Iterator[Image.Image]:
        is_one = isinstance(images, str | Path | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)
        each: Any = [images] if is_one else images
        for are_paths, some in groupby(each, key=lambda image: isinstance(image, str | Path)):
            if are_paths:
                yield from (image for _, image in self._read(_listed(some)))
            else:
                yield from (from_memory(image, self._decoding) for image in some)

    def _batches(self, images: Iterable[Image.Image]) -> Iterator[tuple[Batch, list[np.ndarray]]]:
        """Each with the squares that its parts come from."""
        where, sizes = self._device.where, {self._size, IMAGE_SIZE if self._parts else 0} - {0}
        resized = ({size: to_square(image, size) for size in sizes} for image in images)
        while some := list(islice(resized, _BATCH)):
            pixels = np.stack([each.get(self._size, np.zeros((0, 0, 3), np.uint8)) for each in some])
            squares = [each[IMAGE_SIZE] for each in some if self._parts]
            parts = upload(self._parts.compute(np.stack(squares)), where).float() if self._parts else None
            labels = torch.zeros(len(some), dtype=torch.int64, device=where)
            yield Batch(upload(pixels, where).permute(0, 3, 1, 2) / 255, labels, parts), squares

    @torch.no_grad()
    def _each(self, compute: Callable[[Batch], Tensor], images: Iterable[Image.Image]) -> np.ndarray:
        rows = []
        for batch, _ in self._batches(images):
            with self._device.autocast():
                rows.append(compute(batch).cpu())
        if not rows:
            raise FedDGError("there is no image that can be read")
        return torch.cat(rows).numpy()


def _listed(images: Paths) -> Listing:
    return list_unlabelled([Path(images)] if isinstance(images, str | Path) else list(map(Path, images)))


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")
