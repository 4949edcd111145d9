"""A bundle's model card: the answer, and then its data, estimate, limits and licences."""

import re
from collections.abc import Sequence

from feddg.bundle.description import Description
from feddg.records.estimates import by_site, site_runs
from feddg.records.record import Facts, Record
from feddg.records.series import describe_setting
from feddg.reporting.formats import markdown_text
from feddg.reporting.statistics import METRIC_NAMES
from feddg.reporting.words.answer import answer
from feddg.settings.params import AUTO

_WARNINGS = "## Warnings about its data"
_USE = "An image classifier made by feddg. Use it with `feddg predict THIS_FOLDER IMAGES`."
_OUTSIDE = "Its scores are in the run's report, and outside that guarantee. Nothing else from the images is kept here."


def model_card(description: Description, facts: Facts, estimates: Sequence[Record]) -> str:
    """Return the card of a trained model. `estimates` are the runs of the same setting that each left a domain out."""
    is_chosen = sum(point.source_val is not None for point in facts.curve) > 1 or len(facts.curve) == 1
    rule = "chosen on source validation" if is_chosen else "the last, scored on source validation"
    made = [
        f"Setting: {describe_setting(facts)}",
        f"Checkpoint: round {facts.selected_round}, {rule} ({facts.source_val:.1f}%)",
    ]
    if choice := facts.choice:
        tried = ", ".join(f"{trial.experiment} {trial.score:.1f}" for trial in choice.tried)
        made.insert(0, f"Model: {choice.chosen}, by {choice.rule}" + (f" ({tried})" if tried else ""))
    made += [f"{each.what}: {each.value}, as {each.why}" for each in facts.decisions]
    if privacy := facts.privacy:
        guarantee = f"ε = {privacy.epsilon:.3g} and δ = {privacy.delta:g} for each {privacy.unit}"
        return _card(description, [f"It was trained with differential privacy, at {guarantee}.", _OUTSIDE], made, [])
    opening = answer(estimates) or ["No site was left out, so nothing says how it will do at a new one."]
    return _card(description, [*_threshold(description), *opening], made, _estimate(description, estimates))


def bare_card(description: Description) -> str:
    """Return the card of a model that comes without anything that tells of a single site."""
    opening = (
        "Its estimate, calibration and threshold stayed at the server, since they tell of other sites whose owners "
        "have not agreed to that. `feddg calibrate` gives it a calibration and threshold from your own images."
    )
    return _card(description, [opening], [], [])


def adapted_card(description: Description) -> str:
    opening = [sentence for note in description.adapted for sentence in (note.how, *note.remarks)]
    opening.append(
        "The estimate and the calibration of the model that it came from no longer describe it. Score it on labelled "
        "images that it was not adapted on."
    )
    if description.training.privacy:
        opening.append("Differential privacy covers the images of its first training, not those it was adapted on.")
    return _card(description, opening, [], [])


def calibrated_card(description: Description, card: str) -> str:
    """Return the card of a model that a site has calibrated: what is new, and then its earlier `card`."""
    opening = [*_threshold(description), description.calibration.describe()]
    opening.append("The card below is that of the model before. Its temperature and threshold no longer hold.")
    return "\n\n".join(["# Calibrated at a site", *map(markdown_text, opening), without_warnings(card)])


def _threshold(description: Description) -> list[str]:
    if not (question := description.question) or question.threshold is None:
        return []
    return [
        f'For {question.target}, this model calls an image "{question.positive}" '
        f"from a probability of {question.threshold:.3g} on."
    ]


def without_warnings(card: str) -> str:
    """Return the card without its warnings, which name files in a bundle of format 1 or 2."""
    return re.sub(f"{_WARNINGS}\n\n(- .*\n)+\n", "", card)


def _card(description: Description, opening: Sequence[str], made: Sequence[str], estimate: Sequence[str]) -> str:
    training = description.training
    facts = [
        f"Classes: {', '.join(description.classes)}",
        f"Trained on: {', '.join(training.sources)}, with seed {training.seed}",
        *made,
        *(f"Note: {note}" for note in training.notes if not any(note in each for each in opening)),
    ]
    name = "A model" if training.experiment == AUTO else markdown_text(training.experiment)
    blocks = [
        f"# {name} on {markdown_text(training.dataset)}",
        *(markdown_text(re.sub(r"`(feddg [^`]*)`", r"\1", paragraph)) for paragraph in opening),
        _USE,
        "## Data and training",
        _bullets(facts),
        *([_WARNINGS, _bullets(training.warnings)] if training.warnings else []),
        *estimate,
        "## Limits",
        _bullets(_limits(description)),
        "## Licences",
        _bullets(_licences(description)),
    ]
    return "\n\n".join(blocks) + "\n"


def _estimate(description: Description, estimates: Sequence[Record]) -> list[str]:
    if not (expected := description.estimate):
        return []
    runs = site_runs(estimates)
    scores = [
        f"{site}: {each.value:.1f} ({each.low:.1f} to {each.high:.1f}) on {runs[site][0].n_test:,} images"
        + (f", over {len(runs[site])} seeds" if len(runs[site]) > 1 else "")
        for site, each in by_site(estimates, expected.metric).items()
    ]
    meaning = (
        "Each figure is of another model, trained the same way without that site. This one has seen them all."
        if description.training.held_out is None
        else "The figure is this model's own, at the site that it never saw."
    )
    return [
        "## Estimate",
        f"The {METRIC_NAMES[expected.metric]} in percent, with its 95% interval. {meaning}",
        _bullets(scores),
        f"`feddg evaluate` compares a new site with {expected.describe()}.",
    ]


def _limits(description: Description) -> list[str]:
    flag = (
        "An image far from all that it was trained on, such as noise or a blank, is flagged as unfamiliar. "
        "One that is not flagged may still be of no class that it knows."
        if description.flags_unfamiliar
        else "It cannot flag an image that is unlike those it was trained on: it holds no statistics of them."
    )
    return [
        "It gives every image one of its classes, whatever the image shows.",
        flag,
        description.calibration.describe(),
        "A new site may differ in ways that no site here did. Score it on some labelled images from there first, "
        "with feddg evaluate.",
    ]


def _licences(description: Description) -> list[str]:
    lines = [
        f"{'Needs the frozen' if name in description.frozen_sha256 else 'Made from the'} weights of {name}: "
        + (terms or "licence not known to feddg; see where they are published")
        for name, terms in description.licences.items()
    ]
    return [*lines, "The terms of the images that it was trained on may bind it too."]


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)
