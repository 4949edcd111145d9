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


def test_a_wider_tolerance_holds_for_one_run_and_its_late_numbers_alone():
    expected = dict.fromkeys(["run", "distill without painted"], EXPECTED["run"])
    drifted = {run: numbers | {"round_losses": [0.3]} for run, numbers in expected.items()}
    assert [line.partition(":")[0] for line in mismatches(drifted, expected)] == ["run"]
    wrong = {run: numbers | {"first_loss": [2.02]} for run, numbers in expected.items()}
    assert len(mismatches(wrong, expected)) == 2
