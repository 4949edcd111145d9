"""The figure of `feddg explain`."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from feddg.data.examples import Batch
from feddg.errors import FedDGError
from feddg.evaluation.evidence import evidence
from feddg.evaluation.figures import draw_figures, overlays
from feddg.evaluation.gradcam import grad_cam
from feddg.evaluation.sheets import make_sheet
from feddg.pipeline.loaded import Loaded

_IN_A_ROW = 4


def explain(loaded: Loaded, squares: np.ndarray) -> Image.Image:
    if hasattr(loaded.model, "states"):
        parts = loaded.parts
        masks = [found for square in squares if parts and (found := parts.segment(square))]
        order = parts.options.level_order if parts else "area"
        return draw_figures(loaded.model, loaded.batch(squares), masks, order)["islands"]
    maps, labels = evidence_maps(loaded, squares)
    tiles = overlays(loaded.as_images(squares), maps)
    for tile, label in zip(tiles[1::2], labels.tolist(), strict=True):
        ImageDraw.Draw(tile).text((2, 0), loaded.classes[label], "white", stroke_width=1, stroke_fill="black")
    return make_sheet([tiles[start : start + 2 * _IN_A_ROW] for start in range(0, len(tiles), 2 * _IN_A_ROW)])


def evidence_maps(loaded: Loaded, squares: np.ndarray) -> tuple[Tensor, Tensor]:
    """[B, h, w], and the class that each is for."""
    model, images, encoder = loaded.model, loaded.as_images(squares), loaded.encoder_network()
    labels = torch.zeros(len(images), dtype=torch.int64, device=images.device)
    found = None
    if encoder:
        encoder.to(images.device)
        found = evidence(encoder, lambda: model(Batch(images, labels, encoder(images))), loaded.last_blocks)
    elif "grid" not in model.traits:
        found = evidence(model, lambda: model(Batch(images, labels)))
    elif (maps := grad_cam(model, Batch(images, labels))) is not None:
        with torch.no_grad():
            found = maps, model(Batch(images, labels)).argmax(dim=1)
    if found is None:
        raise FedDGError("this model gives one vector for an image, with no grid behind it, so it has no map to draw")
    return found
