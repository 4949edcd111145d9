"""With the pretrained weights, which are downloaded once."""

import numpy as np
import pytest

from feddg.data.images import decode, to_square
from feddg.device import select_device
from feddg.parts.masks import prompt_points
from feddg.parts.options import PartsOptions
from feddg.parts.segment import Segmenter

pytestmark = pytest.mark.slow


def overlap_with_sam_predictor(segmenter, pixels, prompts):
    """The mean IoU of our masks with those of a plain loop over the package's own predictor."""
    from segment_anything import SamPredictor

    masks, predictor = segmenter(pixels), SamPredictor(segmenter.sam)
    predictor.set_image(pixels)
    theirs = np.stack([predictor.predict(point[None], np.ones(1))[0] for point in prompt_points(prompts, 224)])
    ours = masks.distinct[masks.index]
    return np.mean(((ours & theirs).sum(axis=(2, 3)) + 1e-9) / ((ours | theirs).sum(axis=(2, 3)) + 1e-9))


def test_exact_masks_are_those_of_sams_own_predictor(drawn):
    segmenter = Segmenter(PartsOptions(variant="exact", sam="vit_b", prompts=2), select_device("fp32"))
    assert overlap_with_sam_predictor(segmenter, to_square(decode(drawn / "flat/house/00.bmp"), 224), 2) >= 0.97


def test_fast_sam_finds_a_plain_square():
    pixels = np.full((224, 224, 3), 240, np.uint8)
    pixels[64:160, 64:160] = (200, 30, 30)
    masks = Segmenter(PartsOptions(variant="fast", prompts=1), select_device("fp32"))(pixels)
    square = np.zeros((56, 56), bool)
    square[16:40, 16:40] = True
    assert max((mask & square).sum() / (mask | square).sum() for mask in masks.distinct) > 0.8
