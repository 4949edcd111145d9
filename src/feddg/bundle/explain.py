"""The figure of `feddg explain`."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from feddg.bundle.loaded import Loaded
from feddg.data.batches import Batch
from feddg.errors import FedDGError
from feddg.figures.saliency import evidence, grad_cam
from feddg.figures.tiles import draw_figures, make_sheet, overlays
from feddg.models.base import Backbone
from feddg.models.ensemble import Ensemble
from feddg.pretrained.cache import image_key

_IN_A_ROW = 4


def explain(loaded: Loaded, squares: np.ndarray) -> Image.Image:
    if hasattr(loaded.model, "states"):
        batch, parts = loaded.batch(squares), loaded.settings.parts
        masks = loaded.cache.masks(list(map(image_key, squares))) if loaded.cache else []
        return draw_figures(loaded.model, batch, masks, parts.level_order if parts else "area")["islands"]
    maps, labels = evidence_maps(loaded, squares)
    tiles = overlays(loaded.as_images(squares), maps)
    for tile, label in zip(tiles[1::2], labels.tolist(), strict=True):
        ImageDraw.Draw(tile).text((2, 0), loaded.classes[label], "white", stroke_width=1, stroke_fill="black")
    return make_sheet([tiles[start : start + 2 * _IN_A_ROW] for start in range(0, len(tiles), 2 * _IN_A_ROW)])


def evidence_maps(loaded: Loaded, squares: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the maps [B, h, w], and the class that each is for."""
    encoder = (network := loaded.encoder_network()) and network.to(loaded.device.where)
    # One at a time, since the gradients of a large ViT take 100 MB an image.
    found = [_evidence(loaded.model, encoder, image) for image in loaded.as_images(squares).split(1)]
    maps, labels = map(torch.cat, zip(*found, strict=True))
    return maps, labels


def _evidence(model: Backbone, encoder: nn.Module | None, images: Tensor) -> tuple[Tensor, Tensor]:
    batch, found = Batch(images, torch.zeros(len(images), dtype=torch.int64, device=images.device)), None
    if encoder:
        members = nn.ModuleList([encoder, model] if isinstance(model, Ensemble) else [encoder])
        found = evidence(members, lambda: model(replace(batch, parts=encoder(images))))
    elif "grid" not in model.traits:
        found = evidence(model, lambda: model(batch))
    elif (maps := grad_cam(model, batch)) is not None:
        found = maps, model(batch).argmax(dim=1)
    if found is None:
        raise FedDGError("this model gives one vector for an image, with no grid behind it, so it has no map to draw")
    return found
