"""Compares the numbers of a run with committed expected ones."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from feddg.evaluation.records import Record
from feddg.files import write_file

# Run -> kind of number -> values
Numbers = dict[str, dict[str, list[float]]]

# The most that each kind may differ by: a loss above 1 relatively, accuracy in points. See docs/reproducing.md.
TOLERANCES = {"first_loss": 0.002, "second_loss": 0.04, "round_losses": 0.2, "accuracies": 25.0}
# Lion's steps on the Agglomerator backbone let rounding grow the most.
_WIDER = {f"{name} without painted": {"round_losses": 0.5, "accuracies": 40.0} for name in ("agglomerator", "distill")}


def tolerances(run: str) -> dict[str, float]:
    return TOLERANCES | _WIDER.get(run, {})


def numbers_of(records: Iterable[Record]) -> Numbers:
    found = {}
    for record in records:
        trained = [point for point in record["curve"] if "loss" in point]
        found[f"{record['experiment']} without {record['held_out']}"] = {
            # The first client's first two steps, before rounding errors have had time to grow.
            "first_loss": trained[0]["first_losses"][:1] if trained else [],
            "second_loss": trained[0]["first_losses"][1:2] if trained else [],
            "round_losses": [*(point["loss"] for point in trained), record["curve"][-1]["source_loss"]],
            "accuracies": [record["curve"][-1]["source_val"], record["last"]["accuracy"]],
        }
    return found


def deviation(kind: str, found: list[float], expected: list[float]) -> float:
    if len(found) != len(expected):
        return float("inf")
    pairs = zip(found, expected, strict=True)
    scaled = (abs(ours - theirs) / (1 if kind == "accuracies" else max(theirs, 1)) for ours, theirs in pairs)
    return max(scaled, default=0)


def mismatches(found: Numbers, expected: Numbers) -> list[str]:
    unpaired = [f"{run} is {'not expected' if run in found else 'missing'}" for run in found.keys() ^ expected.keys()]
    return sorted(unpaired) + [
        f"{run}: {kind} are {found[run][kind]}, not {expected[run][kind]}"
        for run in sorted(found.keys() & expected.keys())
        for kind, tolerance in tolerances(run).items()
        if not deviation(kind, found[run][kind], expected[run][kind]) <= tolerance
    ]


def largest_deviations(found: Numbers, expected: Numbers) -> str:
    runs = found.keys() & expected.keys()
    worst = {kind: max((deviation(kind, found[r][kind], expected[r][kind]), r) for r in runs) for kind in TOLERANCES}
    return "\n".join(
        f"{kind}: {size:.2g} of {tolerances(run)[kind]:g} allowed ({run})" for kind, (size, run) in worst.items()
    )


def write_expected(path: Path, numbers: Mapping[str, Mapping[str, list[float]]]) -> None:
    rounded = {
        run: {kind: [round(each, 6) for each in values] for kind, values in kinds.items()}
        for run, kinds in numbers.items()
    }
    lines = [f" {json.dumps(run)}: {json.dumps(rounded[run])}" for run in sorted(rounded)]
    write_file(path, "{\n" + ",\n".join(lines) + "\n}\n")
