"""The comparison behind CI's check of numbers."""

import pytest

from checks.numbers import mismatches

EXPECTED = {"run": {"first_loss": [2.0], "second_loss": [1.5], "round_losses": [0.0], "accuracies": [80.0]}}


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ({"first_loss": [2.0001], "round_losses": [0.001], "accuracies": [82]}, 0),
        ({"first_loss": [2.02]}, 1),
        ({"first_loss": [float("nan")]}, 1),
        ({"round_losses": [], "accuracies": [50]}, 2),
    ],
)
def test_what_counts_as_a_mismatch(change, count):
    assert len(mismatches({"run": EXPECTED["run"] | change}, EXPECTED)) == count


def test_a_missing_run_is_a_mismatch():
    assert mismatches({}, EXPECTED) == ["run is missing"]
