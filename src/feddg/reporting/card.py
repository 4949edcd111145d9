"""A bundle's model card."""

from collections.abc import Mapping, Sequence
from typing import Any

from feddg.evaluation.records import Record
from feddg.reporting.formats import markdown_text
from feddg.reporting.series import accuracy, describe_setting


def model_card(result: Mapping[str, Any], estimates: Sequence[Record]) -> str:
    """`estimates` are the runs of the same setting that each left a domain out."""
    source_val = result["curve"][result["selected_round"] - 1]["source_val"]
    facts = [
        f"Classes: {', '.join(result['classes'])}",
        f"Trained on: {', '.join(result['sources'])}, with seed {result['seed']}",
        f"Setting: {describe_setting(dict(result))}",
        f"Checkpoint: round {result['selected_round']}, chosen on source validation ({source_val:.1f}%)",
        *(f"Note: {note}" for note in result["notes"]),
    ]
    scores = [
        f"{run['held_out']}, seed {run['seed']}: {accuracy(run):.1f}% of {run['n_test']} images" for run in estimates
    ]
    meaning = (
        "Each figure is of another model, trained the same way without that domain. This one has seen them all."
        if result["held_out"] is None
        else "This model's accuracy on the domain that it never saw."
    )
    blocks = [
        f"# {markdown_text(result['experiment'])} on {markdown_text(result['dataset'])}",
        "An image classifier made by feddg. Use it with `feddg predict THIS_FOLDER IMAGES`.",
        _bullets(facts),
        *(["## At a site that it has not seen", meaning, _bullets(scores)] if scores else []),
        *(["## Warnings about its data", _bullets(result["warnings"])] if result["warnings"] else []),
        "## Limits",
        "It gives every image one of its classes, and its confidence is not calibrated for a new site. "
        "Score it on some labelled images from there first: `feddg evaluate THIS_FOLDER DATA`.",
    ]
    return "\n\n".join(blocks) + "\n"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)
