"""Turns rows of a data set into the examples that a backbone reads."""

from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from feddg.config import Settings
from feddg.data.dataset import Dataset
from feddg.data.examples import Examples
from feddg.device import Device
from feddg.encoders.features import Features
from feddg.models.base import Backbone
from feddg.parts.cache import PartsCache
from feddg.parts.options import IMAGE_SIZE
from feddg.privacy.claims import require_groups


def image_sizes(settings: Settings) -> set[tuple[int, bool]]:
    """Of the pixel stores that a run needs, and whether each is padded."""
    sizes = {settings.image_size, IMAGE_SIZE if settings.parts or settings.encoder else 0} - {0}
    return {(size, settings.keep_aspect) for size in sizes}


def open_cache(settings: Settings, device: Device, work: Path) -> Features | PartsCache | None:
    """What fills `batch.parts`."""
    if settings.encoder:
        return Features(settings.encoder, device)
    return PartsCache(settings.parts, device, work) if settings.parts else None


class Inputs:
    def __init__(self, dataset: Dataset, settings: Settings, device: Device, work: Path) -> None:
        require_groups(settings.privacy, dataset.items)
        self.dataset = dataset
        self.device = device
        self._pixels_at = partial(dataset.pixels, keep_aspect=settings.keep_aspect)
        self.pixels = self._pixels_at(settings.image_size) if settings.image_size else None
        self.cache = open_cache(settings, device, work)

    @cached_property
    def keys(self) -> list[str]:
        """Each row's key in the cache. An entry that is missing is computed."""
        return self.cache.fill(self._pixels_at(IMAGE_SIZE)) if self.cache else []

    @property
    def parts_width(self) -> int:
        return self._read_parts(np.array([0])).shape[-1] if self.cache else 0

    def examples(self, rows: list[int], *, parts: bool = True) -> Examples:
        """`parts` says whether those of the parts cache are wanted. An encoder's features always come along."""
        read_parts = self._read_parts if isinstance(self.cache, Features) or (self.cache and parts) else None
        items = [self.dataset.items[row] for row in rows]
        groups = [(item.domain, item.group) if item.group else row for row, item in zip(rows, items, strict=True)]
        domains = [item.domain for item in items]
        return Examples(self.pixels, rows, self.dataset.labels[rows], read_parts, groups=groups, domains=domains)

    def figures(self, model: Backbone, rows: list[int]) -> dict[str, Image.Image]:
        """Of these rows' images, with the model as it is."""
        from feddg.evaluation.figures import draw_figures

        if model.reads_encoder:
            return {}
        cache = self.cache if model.regions and isinstance(self.cache, PartsCache) else None
        batch = self.examples(rows, parts=cache is not None).load(np.arange(len(rows)), self.device.where)
        masks = [found for row in rows if cache and (found := cache.masks(self.keys[row]))]
        return draw_figures(model, batch, masks, cache.options.level_order if cache else "area")

    def _read_parts(self, rows: np.ndarray) -> Tensor:
        assert self.cache is not None
        return self.cache.read([self.keys[row] for row in rows])
