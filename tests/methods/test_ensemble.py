"""The ensemble, its two closed-form heads, and the survey that shapes its training."""

from functools import reduce

import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm

from feddg.data.batches import Batch
from feddg.data.shifts import shifted
from feddg.methods.augmenting.survey import findings, measured, survey_sums
from feddg.methods.closed_form.fit import HeadFitOptions, best_head
from feddg.methods.closed_form.moments import Moments
from feddg.pretrained.encoder import open_tower
from feddg.pretrained.options import EncoderOptions
from tests.support import TINY_ENSEMBLE, same_bits, settings_for, train

LABELS = torch.arange(60) % 2


def surveyed(paint, tints=((1, 1, 1), (1, 1, 1))):
    """The findings on two sites of noisy images, on which `paint` draws each one's class."""
    random, sums = torch.Generator().manual_seed(0), []
    for tint in tints:
        images = 0.3 + 0.2 * torch.rand(len(LABELS), 3, 32, 32, generator=random)
        for number, (image, label) in enumerate(zip(images, LABELS, strict=True)):
            paint(image, int(label), number // 2)
        sums.append(survey_sums(measured(images * torch.tensor(tint).view(3, 1, 1)), LABELS, 2))
    total = reduce(lambda first, second: {name: first[name] + second[name] for name in first}, sums)
    return {name: each.holds for name, each in findings(total).items()}


def left_or_right(image, label, _):
    image[:, 12:20, (2, 22)[label] :][:, :, :8] = 0.9


def top_or_bottom(image, label, _):
    image[:, (2, 22)[label] :, 12:20][:, :8] = 0.9


def dot_or_none_in_any_corner(image, label, number):
    image[:, (2, 22)[number % 2] :, (2, 22)[number // 2 % 2] :][:, :8, :8] += 0.3 * label


def lit_from_the_left_with_a_dot_or_none(image, label, _):
    image[:, :, :8] += 0.1
    image[:, 15:17, 15:17] += 0.2 * label


def red_or_green(image, label, _):
    image[label] += 0.1


@pytest.mark.parametrize(
    ("paint", "turn", "mirror"),
    [
        (left_or_right, False, False),
        (top_or_bottom, False, True),
        (dot_or_none_in_any_corner, True, True),
        (lit_from_the_left_with_a_dot_or_none, True, True),
    ],
)
def test_a_change_is_used_only_if_it_keeps_the_label(paint, turn, mirror):
    found = surveyed(paint)
    assert (found["turn"], found["mirror"]) == (turn, mirror)


def test_colour_is_a_cue_unless_the_sites_differ_more_in_it():
    assert surveyed(red_or_green)["colour"]
    assert not surveyed(red_or_green, ((1, 1, 1), (0.5, 1, 1.5)))["colour"]
    assert not surveyed(left_or_right)["colour"]


def test_too_few_images_turn_nothing():
    found = findings(survey_sums(measured(torch.rand(6, 3, 32, 32)), LABELS[:6], 2))
    assert not found["turn"].holds and "takes to tell" in found["turn"].why


def test_without_stain_an_image_keeps_its_hue():
    images = torch.tensor([0.6, 0.3, 0.1]).view(1, 3, 1, 1).expand(8, 3, 16, 16)
    kept, stained = (shifted(images, np.random.default_rng(0), stain=stain) for stain in (False, True))
    assert torch.allclose(kept[:, 0] / kept[:, 1], torch.tensor(2.0), atol=1e-3)
    assert not torch.allclose(stained[:, 0] / stained[:, 1], torch.tensor(2.0), atol=0.1)


def test_an_inner_feature_is_the_mean_normalised_token_after_its_block(encoder):
    tower, images, seen = open_tower(encoder), torch.rand(2, 3, 224, 224), []
    blocks = tower.body.blocks
    blocks[len(blocks) // 2 - 1].register_forward_hook(lambda _, __, output: seen.append(output))
    feature, inner = tower.encode(images, EncoderOptions(depths=(0.5,)))
    patches = seen[0][:, tower.body.num_prefix_tokens :]
    assert torch.allclose(inner, layer_norm(patches, patches.shape[2:]).mean(dim=1), atol=1e-5)
    assert torch.allclose(feature, tower.encode(images, EncoderOptions())[0], atol=1e-6)


def test_a_head_does_not_depend_on_the_scale_of_a_section():
    features = torch.randn(60, 1, 6, generator=torch.Generator().manual_seed(0)) + LABELS[:, None, None]

    def logits(features):
        moments = Moments.of_site([(features, LABELS)], torch.ones(2, dtype=torch.float64))
        head = best_head(HeadFitOptions(), moments, [], None, torch.tensor([4, 2]), np.random.default_rng(0))
        return features[:, 0] @ head.weight.T + head.bias

    assert torch.allclose(logits(features), logits(features * torch.tensor([1, 1, 1, 1, 0.01, 0.01])), atol=1e-3)


def test_the_share_mixes_the_members_and_has_no_say_in_training(dataset, encoder, tmp_path):
    changes = [{"options.ensemble.share": share} for share in (0, 1, 0.25)]
    (result, weights), (_, other) = (train(dataset, tmp_path, "ensemble", c, base=TINY_ENSEMBLE) for c in changes[:2])
    assert same_bits(weights, other)
    # The frozen member is the first family's model, at a scale of its own.
    alone = train(dataset, tmp_path, "frozen_depths", base={"encoder.models": encoder, "precision": "fp32"})[0]
    assert result["selected"]["confusion"] == alone["selected"]["confusion"]
    batch, logits = Batch(torch.rand(3, 3, 224, 224), torch.zeros(3), torch.rand(3, 1, result["parts_width"])), []
    for change in changes:
        model = settings_for("ensemble", TINY_ENSEMBLE, change).make_model(5, result["parts_width"]).eval()
        model.load_state_dict(weights)
        logits.append(model(batch))
    assert torch.allclose(logits[2], 0.75 * logits[0] + 0.25 * logits[1], atol=1e-4)
    assert torch.allclose(logits[0], batch.parts[:, 0] @ weights["probe.weight"].T + weights["probe.bias"], atol=1e-4)


def test_a_setting_overrides_the_survey_and_travels_with_the_weights(dataset, encoder, tmp_path):
    result, weights = train(dataset, tmp_path, "ensemble", {"options.survey.colour": True}, base=TINY_ENSEMBLE)
    assert weights["colour_is_cue"] and not weights["may_turn"]
    assert result["curve"][0]["chosen"]["survey"][-1]["why"] == "your settings say so"
