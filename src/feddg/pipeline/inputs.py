"""Turns rows of a data set into the examples that a backbone reads."""

from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from feddg.config import Settings
from feddg.data.dataset import Dataset
from feddg.data.examples import Examples
from feddg.device import Device
from feddg.models.base import Backbone
from feddg.parts.cache import PartsCache
from feddg.parts.options import IMAGE_SIZE


def image_sizes(settings: Settings) -> set[int]:
    """Of the pixel stores that a run needs."""
    return ({settings.image_size} - {0}) | ({IMAGE_SIZE} if settings.parts else set())


class Inputs:
    def __init__(self, dataset: Dataset, settings: Settings, device: Device, work: Path) -> None:
        self.dataset = dataset
        self.device = device
        self.pixels = dataset.pixels(settings.image_size) if settings.image_size else None
        self.cache = PartsCache(settings.parts, device, work) if settings.parts else None

    @cached_property
    def keys(self) -> list[str]:
        """Each row's key in the parts cache. An entry that is missing is computed."""
        return self.cache.fill(self.dataset.pixels(IMAGE_SIZE)) if self.cache else []

    @property
    def parts_width(self) -> int:
        return self._read_parts(np.array([0])).shape[-1] if self.cache else 0

    def examples(self, rows: list[int], *, parts: bool = True) -> Examples:
        read_parts = self._read_parts if self.cache and parts else None
        items = [self.dataset.items[row] for row in rows]
        groups = [(item.domain, item.group) if item.group else row for row, item in zip(rows, items, strict=True)]
        domains = [item.domain for item in items]
        return Examples(self.pixels, rows, self.dataset.labels[rows], read_parts, groups=groups, domains=domains)

    def figures(self, model: Backbone, rows: list[int]) -> dict[str, Image.Image]:
        """Of these rows' images, with the model as it is."""
        from feddg.evaluation.figures import draw_figures

        cache = self.cache if model.regions else None
        batch = self.examples(rows, parts=cache is not None).load(np.arange(len(rows)), self.device.where)
        masks = [found for row in rows if cache and (found := cache.masks(self.keys[row]))]
        return draw_figures(model, batch, masks, cache.options.level_order if cache else "area")

    def _read_parts(self, rows: np.ndarray) -> Tensor:
        assert self.cache is not None
        return self.cache.read([self.keys[row] for row in rows])
