"""What a trained model makes of its own sites' images, which its bundle needs. Sites give sums, and no more."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from feddg.config import Settings
from feddg.data.split import Split
from feddg.evaluation.familiarity import Moments, fit_features, fit_looks, looks
from feddg.files import write_file
from feddg.message import tensor_bytes
from feddg.models.base import Backbone
from feddg.models.inference import evaluating
from feddg.parts.options import IMAGE_SIZE
from feddg.pipeline.inputs import Inputs
from feddg.scores import Summary

STATISTICS = "statistics.safetensors"
# [classes, 2, bins], as in a summary.
VALIDATION_SCORES = "validation"
# More would cost time, and change little.
_MOST_IMAGES, _MOST_FOLDS = 2000, 5
_BATCH = 32


def keep_statistics(folder: Path, model: Backbone, inputs: Inputs, sources: Split, settings: Settings) -> None:
    """Beside a run's weights: what its training images are like, and how the validation images score."""
    pixels = inputs.dataset.pixels(settings.image_size or IMAGE_SIZE, settings.keep_aspect)
    folds: dict[int, Moments] = {}
    seen, validation = [], []
    for number, sides in enumerate(sides for sides in sources.values() if sides["train"]):
        rows = _evenly(sides["train"], _MOST_IMAGES // len(sources) + 1)
        site = Moments.of(normalize(torch.cat([features for features, _ in _passes(model, inputs, rows)])))
        fold = number % _MOST_FOLDS
        folds[fold] = folds[fold] + site if fold in folds else site
        for start in range(0, len(rows), _BATCH):
            images = torch.from_numpy(pixels[rows[start : start + _BATCH]]).permute(0, 3, 1, 2) / 255
            seen.append(Moments.of(looks(images)))
        if rows := sides["validation"]:
            logits = torch.cat([logits for _, logits in _passes(model, inputs, rows)])
            validation.append(Summary.of(logits.numpy(), inputs.dataset.labels[rows]).histograms)
    tensors = fit_looks(reduce(add, seen)) | fit_features(list(folds.values()))
    if validation:
        tensors[VALIDATION_SCORES] = torch.from_numpy(reduce(add, validation))
    write_file(folder / STATISTICS, tensor_bytes(tensors))


def _evenly(rows: Sequence[int], most: int) -> list[int]:
    return [rows[place] for place in np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]


@torch.no_grad()
def _passes(model: Backbone, inputs: Inputs, rows: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's pooled features and logits."""
    for batch in inputs.examples(rows, parts=bool(model.regions)).in_order(inputs.device.where, _BATCH):
        with evaluating(model), inputs.device.autocast():
            features = model.forward_features(batch)
            pooled, logits = model.pool(features).float().cpu(), model.forward_head(features).float().cpu()
        yield pooled, logits
