"""`feddg adapt`, and the estimate of its gain."""

import shutil

import numpy as np
import pytest
import torch

import feddg
from feddg.bundle.adapt import class_shares
from feddg.bundle.adaptation import refitted, with_labels, without_labels
from feddg.bundle.offset import site_offset
from feddg.data.batches import Batch
from feddg.errors import FedDGError
from feddg.metrics.summary import Summary
from feddg.models.probe import Frozen, Probe
from feddg.pretrained.options import EncoderOptions
from feddg.study.gains import draw_labelled
from tests.support import TINY, TINY_ENCODER, TINY_ENSEMBLE, command


def shifted_site():
    """Three classes along three axes, all moved far along the first. The model knows them unmoved."""
    labels = torch.arange(90) % 3
    noise = torch.randn(90, 8, generator=torch.Generator().manual_seed(0)) / 10
    unit = torch.nn.functional.normalize
    home = unit(torch.eye(8)[labels] + noise + 4 * torch.eye(8)[7])
    return unit(home + 0.4 * torch.eye(8)[0]), labels


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("way", ["unlabelled", "shares", "labelled"])
def test_a_head_recovers_from_a_sites_offset(has_bias, way):
    features, labels = shifted_site()
    model = Probe(None, 3, parts_width=8, encoder=EncoderOptions()) if has_bias else Frozen(None, 3, parts_width=8)
    model.head.weight.data = torch.eye(8)[:3]
    batch = Batch(torch.zeros(90, 3, 0, 0), labels, features[:, None] if has_bias else features)
    assert (model(batch).argmax(dim=1) == labels).float().mean() < 0.4
    if way == "labelled":
        with_labels(model, [Batch(batch.images[:6], labels[:6], batch.parts[:6])], np.random.default_rng(0))
    else:
        without_labels(model, [batch], np.full(3, 1 / 3) if way == "shares" else None)
    assert (model(batch).argmax(dim=1) == labels).float().mean() > 0.95


def test_a_class_without_images_keeps_the_direction_of_its_row():
    features, labels = shifted_site()
    old = torch.eye(8)[:3].double()
    new, _ = refitted(old, features[labels < 2].double(), labels[labels < 2])
    assert torch.cosine_similarity(new[2], old[2] - old.mean(dim=0), dim=0) == pytest.approx(1)


def site_logits(random, shares, offset, gap=2.5):
    """A site's logits: each class leads by `gap` deviations of the noise, and all are moved by `offset`."""
    labels = random.choice(len(shares), 400, p=shares)
    return gap * np.eye(len(shares))[labels] + random.normal(size=(400, len(shares))) + offset, labels


def gain(logits, labels, shares=None):
    offset = site_offset(logits, shares)
    before, after = (Summary.of(each, labels) for each in (logits, logits - offset.part * offset.logits))
    return after.metric("balanced_accuracy") - before.metric("balanced_accuracy")


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_an_offset_is_taken_off_where_classes_are_even(classes):
    random, even = np.random.default_rng(classes), np.full(classes, 1 / classes)
    assert np.mean([gain(*site_logits(random, even, 1.6 * np.eye(classes)[0])) for _ in range(10)]) > 1.5


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_a_site_that_is_mostly_one_class_and_has_no_offset_is_left_as_it_is(classes):
    random, skewed = np.random.default_rng(classes), np.array([0.9, *[0.1 / (classes - 1)] * (classes - 1)])
    for _ in range(10):
        logits, labels = site_logits(random, skewed, 0)
        assert gain(logits, labels) > -2
        assert site_offset(logits).part < 0.1
        # Removing the whole mean would cost it much.
        assert (logits.argmax(1) == labels).mean() > ((logits - logits.mean(0)).argmax(1) == labels).mean() + 0.1


def test_known_shares_find_the_offset_of_a_skewed_site():
    random, shares, offset = np.random.default_rng(0), np.array([0.9, 0.1]), np.array([1.5, -1.5])
    # At this gap the logits are the classes' true log-likelihoods.
    logits, labels = site_logits(random, shares, offset, gap=1)
    np.testing.assert_allclose(site_offset(logits, shares).logits, offset, atol=0.15)
    assert gain(logits, labels, shares) > 5 > gain(logits, labels)


def test_identical_images_move_nothing():
    assert site_offset(np.tile([3.0, 0, 1], (30, 1))).part == 0


@pytest.mark.parametrize(
    ("given", "shares"), [({"a": 0.9}, [0.9, 0.05, 0.05]), ({"c": 50, "a": 25, "b": 25}, [0.25, 0.25, 0.5])]
)
def test_shares_are_completed(given, shares):
    np.testing.assert_allclose(class_shares(given, "abc"), shares)


@pytest.mark.parametrize("given", [{"a": -0.1}, {"a": 0.7, "b": 0.7}, {"a": 0.2, "b": 0.2, "c": 0.2}, {"a": np.nan}])
def test_impossible_shares_are_refused(given):
    with pytest.raises(FedDGError, match="add up to"):
        class_shares(given, "abc")


def test_no_scored_image_shares_a_patient_with_a_labelled_one():
    random = np.random.default_rng(0)
    labels, groups = np.array([0] * 60 + [1] * 4 + [2]), random.integers(0, 40, 65)
    given, scored = draw_labelled(labels, groups, random)
    assert np.bincount(labels[given], minlength=3).tolist() == [5, 2, 0]
    assert set(scored) == {row for row in range(65) if groups[row] not in groups[given]}


@pytest.mark.parametrize(
    ("experiment", "settings"), [("frozen_siglip2", TINY_ENCODER), ("fedavg", TINY), ("ensemble", TINY_ENSEMBLE)]
)
def test_it_writes_a_new_bundle_without_the_old_sites(experiment, settings, drawn, encoder, tmp_path, capsys):
    old_sites, out = shutil.copytree(drawn, tmp_path / "sites"), tmp_path / "out"
    feddg.run(old_sites, out, experiment=experiment, settings=settings, held_out="painted", controls=False)
    for folder in (old_sites, out / ".work"):
        shutil.rmtree(folder)
    site, before = drawn / "painted", feddg.load_bundle(out).evaluate(drawn / "painted")
    assert "15 labelled images" in feddg.adapt(out, site, tmp_path / "labelled")[0]
    after = feddg.load_bundle(tmp_path / "labelled").evaluate(site)
    assert after["accuracy"] > before["accuracy"]
    assert "flatter" in " ".join(after["warnings"])
    assert "60 unlabelled images" in feddg.adapt(out, drawn, tmp_path / "unlabelled", labelled=False)[0]
    assert feddg.load_bundle(out).evaluate(site)["loss"] == before["loss"]
    with pytest.raises(FedDGError, match="exists"):
        feddg.adapt(out, site, tmp_path / "labelled")
    with pytest.raises(FedDGError, match="needs 20 images or more"):
        feddg.adapt(out, next(site.iterdir()), tmp_path / "few")
    assert not (tmp_path / "few").exists()
    (flat := tmp_path / "flat").mkdir()
    for number, file in enumerate(drawn.glob("*/*/*")):
        shutil.copy(file, flat / f"{number}{file.suffix}")
    assert "60 unlabelled images" in feddg.adapt(out, flat, tmp_path / "without labels")[0]
    assert (
        "of the site's offset" in command(capsys, "adapt", out, flat, "--out", tmp_path / "s", "--share", "car=20%")[1]
    )
    for share, cause in (("car", "--share normal=0.9"), ("cars=0.2", "did you mean 'car'")):
        assert cause in command(capsys, "adapt", out, flat, "--out", tmp_path / "t", "--share", share)[0]
    with pytest.raises(FedDGError, match="shares stand in for labels"):
        feddg.adapt(out, site, tmp_path / "t", shares={"car": 0.2})
    for text, cause in (("path,label\n0,a\ngone,b", "line 3"), ("path,finding\n0,a", "--label-column")):
        (flat / "labels.csv").write_text(text)
        with pytest.raises(FedDGError, match=f"{cause}.*give --unlabelled"):
            feddg.adapt(out, flat, tmp_path / "refused")
