"""The parts cache: masks and embeddings kept apart, keyed on pixels, weights, settings and code."""

import gc
import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feddg.device import Device
from feddg.errors import FedDGError
from feddg.files import digest
from feddg.parts.code import VERSION_1_MASKS_CODE, embeddings_code, masks_code
from feddg.parts.masks import Masks, hierarchy
from feddg.parts.options import LEVELS, PartsOptions
from feddg.parts.shards import Entry, Shards
from feddg.progress import count_work, progress, say
from feddg.weights.hub import SAM_WEIGHTS, weights_digest

# A model trained on parts of one version needs that version's for good. So raise this, and keep the old computation,
# when a release changes what is computed.
FORMAT = 2
_RECENT_MASKS = 32
_SHARD_IMAGES = 32
_SHARD_SECONDS = 30


def image_key(pixels: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:32]


def frozen_weights(options: PartsOptions) -> list[str]:
    """The names of the models that these parts need."""
    return [options.encoder, SAM_WEIGHTS[options.sam]] if options.regions == "sam" else [options.encoder]


class PartsCache:
    def __init__(self, options: PartsOptions, device: Device, work: Path, version: int = FORMAT) -> None:
        """Version 1 has its own folder, no code in its keys, and antialiases DINOv2's position embeddings."""
        if version not in range(1, FORMAT + 1):
            raise FedDGError(f"parts of version {version} are from a newer feddg: upgrade to use them")
        self.options = options
        self.device = device
        self.version = version
        folder = work / "parts" / f"v{version}"
        encoder, *sam = (weights_digest(name) for name in frozen_weights(options))
        masks_key, self._masks = None, None
        if sam:
            masks_key = digest(sam, options.variant, options.prompts, device.precision)[:16]
            # SAM is the costly half, so its masks of version 1 serve as long as its code means the same.
            same = [work / "parts/v1" / f"masks-{masks_key}"] if masks_code() == VERSION_1_MASKS_CODE else []
            if version > 1:
                masks_key = digest(masks_key, masks_code())[:16]
            self._masks = Shards(folder / f"masks-{masks_key}", ("bits", "shape", "index"), same if version > 1 else [])
        code = [embeddings_code()] if version > 1 else []
        self.key = digest(encoder, options.regions, masks_key, device.precision, *code)[:16]
        self._embeddings = Shards(
            folder / f"embeddings-{self.key}", ("vectors", "index", "areas") if sam else ("vectors",)
        )
        self._recent_masks: dict[str, Entry] = {}

    def fill(self, pixels: np.ndarray, rows: Iterable[int] | None = None, forecast_for: int | None = None) -> list[str]:
        """Compute what is missing for `rows` of uint8 [N, 224, 224, 3], and return their keys.

        It says how much disk `forecast_for` images will take, by default those that are missing.
        """
        rows = range(len(pixels)) if rows is None else list(rows)
        keys = [image_key(pixels[row]) for row in rows]
        missing = {key: row for key, row in zip(keys, rows, strict=True) if not self._has(key)}
        masks: dict[str, Entry] = {}
        embeddings: dict[str, Entry] = {}
        saved = time.monotonic()
        for done, (key, row) in enumerate(progress(missing.items(), "parts", unit="image"), start=1):
            found = None
            if self._masks is not None:
                found = Masks.unpack(self._masks[key]) if key in self._masks else self._segment(pixels[row])
                if key not in self._masks:
                    masks[key] = found.pack()
            if key not in self._embeddings:
                embeddings[key] = self._embed(pixels[row], found)
            if done == 1:
                images = len(missing) if forecast_for is None else forecast_for
                _forecast(images, [masks.get(key, {}), embeddings.get(key, {})])
            count_work(1)
            if done % _SHARD_IMAGES == 0 or done == len(missing) or time.monotonic() - saved > _SHARD_SECONDS:
                if self._masks is not None:
                    self._masks.add(masks)
                self._embeddings.add(embeddings)
                masks, embeddings, saved = {}, {}, time.monotonic()
        # Training needs the memory more than it needs these models. Their frozen layers refer to themselves.
        for model in ("_segment", "_embed"):
            if self.__dict__.pop(model, None):
                gc.collect()
        return keys

    def compute(self, pixels: np.ndarray) -> Tensor:
        """What `read(fill(pixels))` gives, but nothing is written, and the frozen models stay loaded."""
        states = []
        for image in pixels:
            key = image_key(image)
            entry = self._embeddings[key] if key in self._embeddings else self._embed(image, self.segment(image))
            states.append(self._state(entry))
        return torch.from_numpy(np.stack(states))

    def segment(self, pixels: np.ndarray) -> Masks | None:
        """The masks of uint8 [224, 224, 3], if these parts have any. Nothing is written."""
        key = image_key(pixels)
        if self._masks is None or key in self._masks:
            return self.masks(key)
        # A figure asks for an image's state, and then for its masks.
        if key not in self._recent_masks:
            if len(self._recent_masks) == _RECENT_MASKS:
                del self._recent_masks[next(iter(self._recent_masks))]
            self._recent_masks[key] = self._segment(pixels).pack()
        return Masks.unpack(self._recent_masks[key])

    def missing(self, pixels: np.ndarray) -> list[int]:
        return [row for row in range(len(pixels)) if not self._has(image_key(pixels[row]))]

    def read(self, keys: Sequence[str]) -> Tensor:
        """float16 [B, 3, 196, 256], CCNet's initial state, or [B, D] for whole images."""
        return torch.from_numpy(np.stack([self._state(self._embeddings[key]) for key in keys]))

    def masks(self, key: str) -> Masks | None:
        return None if self._masks is None else Masks.unpack(self._masks[key])

    def _has(self, key: str) -> bool:
        return key in self._embeddings and (self._masks is None or key in self._masks)

    def _state(self, entry: Entry) -> np.ndarray:
        if self.options.regions == "image":
            return entry["vectors"][0]
        if self.options.regions == "cells":
            return np.stack([entry["vectors"]] * LEVELS)
        return entry["vectors"][hierarchy(entry["index"], entry["areas"], self.options.level_order)]

    @cached_property
    def _segment(self) -> Callable[[np.ndarray], Masks]:
        from feddg.parts.segment import Segmenter

        return Segmenter(self.options, self.device)

    @cached_property
    def _embed(self) -> Callable[[np.ndarray, Masks | None], Entry]:
        from feddg.parts.embed import Embedder

        return Embedder(self.options, self.device, self.version)


def _forecast(images: int, entries: list[Entry]) -> None:
    if (megabytes := images * sum(array.nbytes for entry in entries for array in entry.values()) / 1e6) > 100:
        say(f"Parts for {images:,} images take about {megabytes:,.0f} MB of disk.")
