"""What an image's `batch.parts` holds under an encoder, computed once and then read from the cache.

It is [1 + views, D]: the feature of the image and of each view. With `last_blocks` it is [rows, C]: the image's
feature, cut into rows as wide as a token, and then the tokens.
"""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from feddg.data.shifts import shifted
from feddg.device import Device, upload
from feddg.encoders.fused import fuse
from feddg.encoders.options import EncoderOptions
from feddg.encoders.store import Store, cache_folder, code_of
from feddg.encoders.towers import Tower, open_tower
from feddg.parts.cache import image_key
from feddg.progress import count_work, progress, say
from feddg.seeds import generator

_SHARD_IMAGES = 64


@cache
def features_code() -> list[str]:
    """Of the towers, and of the views."""
    return code_of("encoders.towers.open_tower", "data.shifts.shifted")


class Network(nn.Module):
    """From images [B, 3, 224, 224] in [0, 1] to their parts without views. It can be differentiated and exported."""

    def __init__(self, options: EncoderOptions) -> None:
        super().__init__()
        self.last_blocks = options.last_blocks
        self.towers = nn.ModuleList(open_tower(name, options.last_blocks) for name in options.weights)

    def forward(self, images: Tensor) -> Tensor:
        if not self.last_blocks:
            return joined([tower(images) for tower in self.towers])[:, None]
        tower = self.towers[0]
        assert isinstance(tower, Tower)
        tokens = tower.tokens(images, self.last_blocks)
        return with_tokens(tower.from_tokens(tokens, self.last_blocks), tokens)


def joined(features: Sequence[Tensor]) -> Tensor:
    """Of unit length, with an equal share for each encoder."""
    return functional.normalize(torch.cat(list(features), dim=-1), dim=-1)


def with_tokens(features: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([features.unflatten(1, (-1, tokens.shape[2])), tokens.float()], dim=1)


class Features:
    def __init__(self, options: EncoderOptions, device: Device) -> None:
        self.options = options
        self._encoders = [_Encoder(name, options.last_blocks, device) for name in options.weights]

    def missing(self, pixels: np.ndarray) -> list[int]:
        return [row for row in range(len(pixels)) if not self._has(image_key(pixels[row]))]

    def fill(self, pixels: np.ndarray, rows: Iterable[int] | None = None, forecast_for: int = 0) -> list[str]:
        """Compute what is missing for `rows` of uint8 [N, 224, 224, 3], and return their keys.

        It says how much disk `forecast_for` images will take.
        """
        rows = range(len(pixels)) if rows is None else list(rows)
        keys = [image_key(pixels[row]) for row in rows]
        missing = list({key: row for key, row in zip(keys, rows, strict=True) if not self._has(key)}.values())
        with progress(None, "features", total=len(missing), unit="image") as bar:
            for start in range(0, len(missing), _SHARD_IMAGES):
                some = pixels[missing[start : start + _SHARD_IMAGES]]
                for encoder in self._encoders:
                    encoder.keep(some, self.options.views, 1 / len(self._encoders))
                bar.update(len(some))
                if not start and forecast_for and self.options.last_blocks:
                    megabytes = forecast_for * self.read([image_key(some[0])]).half().nbytes / 1e6
                    say(f"Tokens for {forecast_for:,} images take about {megabytes:,.0f} MB in {cache_folder()}.")
        for encoder in self._encoders:
            encoder.__dict__.pop("tower", None)
        return keys

    def read(self, keys: Sequence[str]) -> Tensor:
        views = range(1 + self.options.views)
        return self._assembled([[each.read(key, views) for key in keys] for each in self._encoders])

    def compute(self, pixels: np.ndarray) -> Tensor:
        """What `read(fill(pixels))` gives, less the views. Nothing is written, and the towers stay loaded."""
        return self._assembled([each.compute(pixels) for each in self._encoders])

    def network(self) -> Network:
        return Network(self.options)

    def _has(self, key: str) -> bool:
        return all(each.has(key, view) for each in self._encoders for view in range(1 + self.options.views))

    def _assembled(self, entries: list[list[list[np.ndarray]]]) -> Tensor:
        """From each encoder's arrays for each image: its views' features, or its feature and its tokens."""
        if self.options.last_blocks:
            return with_tokens(*(torch.from_numpy(np.stack(each)) for each in zip(*entries[0], strict=True)))
        return joined([torch.from_numpy(np.array(each)) for each in entries])


class _Encoder:
    """One model's tower and stores. View 0 is the image itself."""

    def __init__(self, name: str, last_blocks: int, device: Device) -> None:
        self.name, self.last_blocks, self.device = name, last_blocks, device
        tower_code, self._views_code = features_code()
        self.features = Store("features", name, device.precision, tower_code)
        self.tokens = Store("tokens", name, device.precision, tower_code, last_blocks) if last_blocks else None

    @cached_property
    def tower(self) -> Tower:
        fuse(tower := open_tower(self.name, self.last_blocks), self.device)
        return tower

    def has(self, key: str, view: int = 0) -> bool:
        return self._name(key, view) in self.features and (self.tokens is None or key in self.tokens)

    def read(self, key: str, views: Iterable[int] = (0,)) -> list[np.ndarray]:
        features = [self.features[self._name(key, view)]["values"] for view in views]
        return features if self.tokens is None else [*features, self.tokens[key]["values"]]

    def compute(self, pixels: np.ndarray) -> list[list[np.ndarray]]:
        keys = list(map(image_key, pixels))
        new = [(row, 0) for row, key in enumerate(keys) if not self.has(key)]
        found = dict(zip(new, self._encode(pixels, new), strict=True))
        return [found.get((row, 0)) or self.read(key) for row, key in enumerate(keys)]

    def keep(self, pixels: np.ndarray, views: int, work: float) -> None:
        keys = list(map(image_key, pixels))
        new = [(row, view) for view in range(1 + views) for row, key in enumerate(keys) if not self.has(key, view)]
        names = [self._name(keys[row], view) for row, view in new]
        entries = dict(zip(names, self._encode(pixels, new, work * len(keys) / max(len(new), 1)), strict=True))
        if self.tokens is not None:
            self.tokens.add({name: {"values": entry[1]} for name, entry in entries.items()})
        self.features.add({name: {"values": entry[0]} for name, entry in entries.items() if name not in self.features})

    def _name(self, key: str, view: int) -> str:
        return f"{key}-{view}-{self._views_code}" if view else key

    @torch.inference_mode()
    def _encode(self, pixels: np.ndarray, wanted: list[tuple[int, int]], work: float = 0) -> list[list[np.ndarray]]:
        """For each (row, view)."""
        entries: list[list[np.ndarray]] = []
        at_once = 8 if self.device.where.type == "cpu" else _SHARD_IMAGES
        for start in range(0, len(wanted), at_once):
            images = torch.cat([self._view(pixels[row], view) for row, view in wanted[start : start + at_once]])
            with self.device.autocast():
                if self.last_blocks:
                    tokens = self.tower.tokens(images, self.last_blocks)
                    outputs = [self.tower.from_tokens(tokens, self.last_blocks), tokens.half()]
                else:
                    outputs = [self.tower(images)]
            entries += map(list, zip(*(each.cpu().numpy() for each in outputs), strict=True))
            count_work(work * len(images))
        return entries

    def _view(self, pixels: np.ndarray, view: int) -> Tensor:
        """It depends on the picture and the view's number alone, so every seed and fold shares it."""
        image = upload(np.array(pixels), self.device.where).permute(2, 0, 1)[None] / 255
        return shifted(image, generator(0, image_key(pixels), view)) if view else image
