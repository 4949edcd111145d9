"""Temperatures, thresholds, and the runs that they may come from."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from feddg.evaluation.calibration import calibration_errors, fit_temperature, operating_point
from feddg.evaluation.expected import Expected
from feddg.evaluation.intervals import Estimate
from feddg.pipeline.calibrate import calibrate
from feddg.scores import Summary

SITES = ("east", "north", "south")


def drawn_logits(seed, temperature, images=3000, classes=3):
    """The labels are drawn from the softmax at that temperature."""
    random = np.random.default_rng(seed)
    logits = random.normal(0, 2, (images, classes))
    return temperature * logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def result(held_out, sources, temperature=3, *, classes=3, seed=0, setting="a", images=True):
    logits, labels = drawn_logits([seed, *(held_out or "").encode()], temperature, classes=classes)
    names = list("xyz"[:classes])
    return {
        "held_out": held_out,
        "sources": sources,
        "seed": seed,
        "settings": {"backbone": setting},
        "classes": names,
        "summary": Summary.of(logits, labels).to_json(),
        "images": {"logits": logits.tolist(), "label": [names[label] for label in labels]} if images else {},
    }


def folds(**keywords):
    return [result(site, [other for other in SITES if other != site], **keywords) for site in SITES]


@pytest.mark.parametrize("temperature", [0.25, 1, 12])
def test_the_temperature_that_drew_the_labels_is_found(temperature):
    sites = [drawn_logits(seed, temperature) for seed in range(3)]
    assert fit_temperature(sites) == pytest.approx(temperature, rel=0.04)
    before, after = calibration_errors(sites)
    assert after < 3 and (before > 15) == (temperature != 1)


def test_with_two_classes_it_is_logistic_regression():
    logits, labels = drawn_logits(0, 4, classes=2)
    slope = LogisticRegression(C=np.inf, fit_intercept=False).fit(np.diff(logits), labels).coef_.item()
    assert fit_temperature([(logits, labels)]) == pytest.approx(1 / slope, rel=0.01)


def test_eight_images_without_an_error_give_nine_in_ten():
    logits = np.tile([3.0, 0], (8, 1))
    assert softmax(logits[0] / fit_temperature([(logits, np.zeros(8, int))]))[0] == pytest.approx(0.9, abs=1e-4)


def test_a_model_is_calibrated_only_on_runs_that_met_no_other_site():
    runs = folds()
    final, scores = calibrate(result(None, SITES), [*runs, *folds(temperature=9, seed=1)], None)
    assert (final.basis, final.sites, final.images, scores.shape) == ("left-out images", [*SITES], 9000, (3, 3, 2, 256))
    assert final.temperature == pytest.approx(3, rel=0.04)
    assert calibrate(result(None, SITES), folds(setting="another"), None)[0].basis == "none"
    own, _ = calibrate(runs[0], runs, Summary.of(*drawn_logits(0, 1, images=50)).histograms)
    assert (own.basis, own.temperature, own.images) == ("source validation", None, 50)
    assert "not calibrated" in own.describe()
    inner, _ = calibrate(runs[0], [*runs, result("north", ["south"], 7)], None)
    assert (inner.sites, inner.temperature) == (["north"], pytest.approx(7, rel=0.06))


def test_summaries_calibrate_two_classes_and_say_that_they_cannot_more():
    final = result(None, SITES, classes=2)
    exact, binned = (calibrate(final, folds(classes=2, images=each), None)[0] for each in (True, False))
    assert (binned.basis, binned.temperature) == ("left-out summaries", pytest.approx(exact.temperature, rel=0.01))
    three, scores = calibrate(result(None, SITES), folds(images=False), None)
    assert (three.temperature, scores.sum()) == (None, 3 * 9000)
    assert "only summaries" in three.describe()


def point_for(sites, wanted):
    histograms = np.stack([Summary.of(*site).histograms[1] for site in sites])
    return operating_point(histograms, SITES[: len(sites)], "y", wanted, sites[0][0].shape[1], "There")


@pytest.mark.parametrize(("wanted", "classes"), [(0.5, 2), (0.9, 3), (0.99, 5), (1, 2)])
def test_a_threshold_gives_its_sensitivity_and_what_it_says_at_a_new_site(wanted, classes):
    *sites, new = (drawn_logits(seed, 1, 6000, classes) for seed in range(4))
    point = point_for(sites, wanted)

    def rates(logits, labels):
        called = softmax(logits, axis=1)[:, 1] >= point.threshold
        return called[labels == 1].mean(), 1 - called[labels != 1].mean()

    assert wanted <= rates(*map(np.concatenate, zip(*sites, strict=True)))[0] < wanted + 0.02
    assert rates(*new) == pytest.approx((point.sensitivity.percent / 100, point.specificity.percent / 100), abs=0.03)


def test_what_to_expect_comes_from_thresholds_that_did_not_see_the_site():
    """Each site's positives score 1, 2 or 3. The others' threshold misses all of east's."""
    sites = [(np.array([[0, score]] * 10 + [[0, -1]] * 5), np.array([1] * 10 + [0] * 5)) for score in (1, 2, 3)]
    point = point_for(sites, 0.95)
    assert (point.sensitivity.hits, point.sensitivity.images, point.specificity.hits) == (20, 30, 15)
    assert "fewest at east: 0 of 10" in point.summary
    assert point.too_few and "there were 30, and it takes 59" in point.summary
    assert not point_for(sites, 0.9).too_few


@pytest.mark.parametrize(
    ("found", "verdict", "words"),
    [
        ((72, 68, 76), "within", "left out."),
        ((55, 52, 58), "within", "worse than any of those, of which a was lowest at 60.0."),
        ((45, 30, 60), "below", "may be chance."),
        ((45, 43, 47), "below", "left out."),
        ((97, 95, 99), "above", "left out."),
    ],
)
def test_a_new_site_against_the_estimate(found, verdict, words):
    expected = Expected(metric="accuracy", sites={"a": 60, "b": 70, "c": 80}, low=50, high=90, predicts=True)
    assert expected.verdict(Estimate(*found)) == verdict
    assert expected.compare(Estimate(*found)).endswith(words)
