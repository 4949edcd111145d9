"""The cache of what frozen networks compute for an image: `batch.parts`, in training and in prediction.

An entry is found by the image's pixels, in a folder that is keyed on the weights, the options and a version.
"""

import gc
import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feddg.compute.device import Device, batch_that_fits, upload
from feddg.core.files import digest
from feddg.core.progress import count_work, progress, say
from feddg.core.seeds import generator
from feddg.data.shifts import shifted
from feddg.errors import FedDGError
from feddg.pretrained.encoder import Tower, assemble, open_tower, parts_tower
from feddg.pretrained.hub import weights_digest
from feddg.pretrained.options import LEVELS, EncoderOptions, FrozenOptions, PartsOptions
from feddg.pretrained.sam.masks import Masks, hierarchy
from feddg.pretrained.store import VERSION, Store, cache_folder, stamps

_SHARD_IMAGES = 64
_SHARD_SECONDS = 30
# The memory that one image takes on its way through an encoder, with some to spare.
_IMAGE_BYTES = 64e6


def image_key(pixels: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:32]


def masks_at_once(device: Device) -> int:
    """Return how many masked images go through the encoder together."""
    return batch_that_fits(device.where, _IMAGE_BYTES, 8)


def open_cache(options: FrozenOptions, device: Device, work: Path, version: int | None = None) -> "Cache":
    """Return the cache for these options, without reading it. `version` is that of a bundle's parts."""
    if isinstance(options, EncoderOptions):
        return _Features(options, device)
    return _Parts(options, device, work, VERSION["embeddings"] if version is None else version)


class Cache:
    """Computes, saves and reads the entries of images. `pixels` is always uint8 [N, 224, 224, 3]."""

    def __init__(self, slots: list[tuple[Store, str]], device: Device, usual_batch: int) -> None:
        """Each image has an entry in each slot: a store, and what follows the image's key in the entry's name.

        `usual_batch` is the number of images that are encoded at once, except on a GPU.
        """
        self._slots, self._device = slots, device
        self._images_at_once = min(batch_that_fits(device.where, _IMAGE_BYTES, usual_batch), _SHARD_IMAGES)
        self._networks: dict[str, Any] = {}

    @property
    def key(self) -> str:
        """Return a hash of all that the entries depend on, besides the images."""
        return digest([(store.folders[0].name, suffix) for store, suffix in self._slots])[:16]

    def missing(self, pixels: np.ndarray) -> list[int]:
        """Return the rows that `fill` would compute."""
        return self._lacking(list(map(image_key, pixels)))

    def fill(self, pixels: np.ndarray, rows: Iterable[int] | None = None, forecast_for: int | None = None) -> list[str]:
        """Compute and save what is missing for `rows`, and return their keys.

        It says how much disk `forecast_for` images will take, by default those that are missing.
        """
        rows = range(len(pixels)) if rows is None else list(rows)
        keys = [image_key(pixels[row]) for row in rows]
        missing = list({keys[place]: rows[place] for place in self._lacking(keys)}.values())
        stores, saved = list(dict.fromkeys(store for store, _ in self._slots)), time.monotonic()
        with progress(None, "encoding", total=len(missing), unit="image") as bar:
            for start in range(0, len(missing), self._images_at_once):
                self._add(some := pixels[missing[start : start + self._images_at_once]])
                bar.update(len(some))
                count_work(len(some))
                if start == 0:
                    _say_disk_needed(stores, len(some), len(missing) if forecast_for is None else forecast_for)
                done = start + len(some)
                if done % _SHARD_IMAGES == 0 or done == len(missing) or time.monotonic() - saved > _SHARD_SECONDS:
                    for store in stores:
                        store.save()
                    saved = time.monotonic()
        # Training needs the memory more than these networks, whose layers refer to themselves.
        if self._networks:
            self._networks.clear()
            gc.collect()
        return keys

    def compute(self, pixels: np.ndarray) -> Tensor:
        """Return what `read(fill(pixels))` would, but save no entry and keep the networks loaded."""
        missing = self._lacking(keys := list(map(image_key, pixels)))
        for start in range(0, len(missing), self._images_at_once):
            self._add(pixels[missing[start : start + self._images_at_once]])
        return self.read(keys)

    def read(self, keys: Sequence[str]) -> Tensor:
        """Return `batch.parts` for these images, in the shape that `Encoder` describes."""
        raise NotImplementedError

    def masks(self, keys: Sequence[str]) -> list[Masks]:
        """Return the masks of images that are filled or were last computed. It is empty if SAM is not used."""
        return []

    def _add(self, pixels: np.ndarray) -> None:
        """Compute the entries that these images lack, and leave them unsaved."""
        raise NotImplementedError

    def _lacking(self, keys: list[str]) -> list[int]:
        """Return the positions of the keys that lack a saved entry. What `compute` left unsaved is dropped."""
        for store, suffix in self._slots:
            store.unsaved.clear()
            store.find(key + suffix for key in keys)
        return [row for row, key in enumerate(keys) if any(key + suffix not in store for store, suffix in self._slots)]

    def _network(self, name: str, load: Callable[[], Any]) -> Any:
        if name not in self._networks:
            self._networks[name] = load()
        return self._networks[name]


class _Parts(Cache):
    """Masks and float16 embeddings, in the work folder.

    A processor encodes each image alone, so that no bit depends on other images.
    """

    def __init__(self, options: PartsOptions, device: Device, work: Path, version: int) -> None:
        if version not in range(1, VERSION["embeddings"] + 1):
            raise FedDGError(f"parts of version {version} are from a newer feddg: upgrade to use them")
        self._options, self._version = options, version
        encoder, *sam = map(weights_digest, options.weights)
        folder, masks_key, self._masks = work / f"parts/v{version}", None, None
        if sam:
            masks_key = digest(sam, options.variant, options.prompts, device.precision)[:16]
            # SAM is the costly half, so the masks in the first folder serve as long as their version stands.
            folders = [work / f"parts/v1/masks-{masks_key}"] if version == 1 or VERSION["masks"] == 1 else []
            if version > 1:
                masks_key = digest(masks_key, stamps("masks")[0])[:16]
                folders.insert(0, folder / f"masks-{masks_key}")
            self._masks = Store(folders, ("bits", "shape", "index"))
        key = encoder, options.regions, masks_key, device.precision
        keys = [digest(*key, stamp) for stamp in stamps("embeddings", version)] if version > 1 else [digest(*key)]
        fields = ("vectors", "index", "areas") if sam else ("vectors",)
        self._embeddings = Store([folder / f"embeddings-{each[:16]}" for each in keys], fields)
        self._masks_at_once = masks_at_once(device)
        super().__init__([(store, "") for store in (self._masks, self._embeddings) if store], device, usual_batch=1)

    def read(self, keys: Sequence[str]) -> Tensor:
        entries = [self._embeddings[key] for key in keys]
        if self._masks:
            order = self._options.level_order
            states = [each["vectors"][hierarchy(each["index"], each["areas"], order)] for each in entries]
        elif self._options.regions == "cells":
            states = [np.stack([each["vectors"]] * LEVELS) for each in entries]
        else:
            states = [each["vectors"][0] for each in entries]
        return torch.from_numpy(np.stack(states))

    def masks(self, keys: Sequence[str]) -> list[Masks]:
        return [Masks.unpack(self._masks[key]) for key in keys] if self._masks else []

    @torch.inference_mode()
    def _add(self, pixels: np.ndarray) -> None:
        named = {image_key(image): image for image in pixels}
        if self._masks and (new := [key for key in named if key not in self._masks]):
            from feddg.pretrained.sam.segment import Segmenter

            segment = self._network("sam", partial(Segmenter, self._options, self._device))
            found = segment(np.stack([named[key] for key in new]))
            self._masks.unsaved |= {key: masks.pack() for key, masks in zip(new, found, strict=True)}
        if new := [key for key in named if key not in self._embeddings]:
            tower = self._network("tower", partial(parts_tower, self._options, self._version, self._device))
            masks = self.masks(new)
            images = upload(np.stack([named[key] for key in new]), self._device.where).permute(0, 3, 1, 2) / 255
            with self._device.autocast():
                vectors = self._embed(tower, images, masks)
            for row, key in enumerate(new):
                entry = {"index": masks[row].index, "areas": masks[row].areas} if masks else {}
                self._embeddings.unsaved[key] = entry | {"vectors": vectors[row].half().cpu().numpy()}

    def _embed(self, tower: Tower, images: Tensor, masks: list[Masks]) -> list[Tensor]:
        """Return each image's vectors: one for each of its distinct masks, or for each of its regions."""
        if not masks:
            return list(tower.regions(images, self._options.regions))
        distinct = (upload(each.distinct, self._device.where) for each in masks)
        if self._options.variant == "fast":
            return tower.under_masks(images, distinct)
        pairs = zip(images.split(1), distinct, strict=True)
        return [tower.masked_images(image, own, self._masks_at_once) for image, own in pairs]


class _Features(Cache):
    """Each model's feature of the image and of its views, and any tokens, in the user's own cache folder."""

    def __init__(self, options: EncoderOptions, device: Device) -> None:
        self._options = options
        # View 0 is the image itself.
        self._suffixes = ["", *(f"-{view}-{stamps('views')[0]}" for view in range(1, options.views + 1))]
        self._stores: dict[str, list[Store]] = {}
        kinds: list[tuple[str, list[float]]] = [("features", []), *(("depth", [depth]) for depth in options.depths)]
        if options.last_blocks:
            kinds.append(("tokens", [options.last_blocks]))
        for model in options.weights:
            for kind, more in kinds:
                keys = [digest(weights_digest(model), device.precision, stamp, *more) for stamp in stamps("features")]
                self._stores.setdefault(model, []).append(Store([cache_folder() / f"{kind}-{k[:16]}" for k in keys]))
        slots = [(store, suffix) for own in self._stores.values() for store in own for suffix in self._suffixes]
        super().__init__(slots, device, usual_batch=8 if device.where.type == "cpu" else _SHARD_IMAGES)

    def read(self, keys: Sequence[str]) -> Tensor:
        def values(store: Store) -> Tensor:
            return torch.from_numpy(np.array([[store[key + end]["values"] for end in self._suffixes] for key in keys]))

        return assemble([list(map(values, self._stores[model])) for model in self._options.weights], self._options)

    @torch.inference_mode()
    def _add(self, pixels: np.ndarray) -> None:
        last_blocks, device = self._options.last_blocks, self._device
        for model, stores in self._stores.items():
            for view, suffix in enumerate(self._suffixes):
                named = {image_key(image) + suffix: image for image in pixels}
                if not (new := [name for name in named if any(name not in store for store in stores)]):
                    continue
                tower = self._network(model, partial(open_tower, model, last_blocks, device))
                images = torch.cat([self._view(named[name], view) for name in new])
                with device.autocast():
                    feature, *more = tower.encode(images, self._options)
                # Tokens are large.
                more = [each.half() for each in more] if last_blocks else more
                for store, values in zip(stores, [feature, *more], strict=True):
                    rows = zip(new, values.cpu().numpy(), strict=True)
                    store.unsaved |= {name: {"values": row} for name, row in rows if name not in store}

    def _view(self, pixels: np.ndarray, view: int) -> Tensor:
        """Return a view that depends on the picture and its number alone, so that every seed and fold shares it."""
        image = upload(np.array(pixels), self._device.where).permute(2, 0, 1)[None] / 255
        return shifted(image, generator(0, image_key(pixels), view)) if view else image


def _say_disk_needed(stores: list[Store], computed: int, images: int) -> None:
    size = sum(array.nbytes for store in stores for entry in store.unsaved.values() for array in entry.values())
    if (megabytes := size * images / computed / 1e6) > 100:
        say(f"The cache for {images:,} images takes about {megabytes:,.0f} MB in {stores[0].folders[0].parent}.")
