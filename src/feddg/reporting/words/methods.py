"""`methods.md`: a paragraph for a paper's methods section, and what a reporting checklist asks that a record knows."""

from collections.abc import Sequence

from feddg.core.text import counted
from feddg.records import estimates
from feddg.records.record import Record
from feddg.records.series import describe_setting, run_notes
from feddg.records.subgroups import findings_of
from feddg.reporting.formats import markdown_text
from feddg.reporting.statistics import METRIC_NAMES, interval_text, listed
from feddg.reporting.words import question as asked
from feddg.reporting.words.headlines import headlines

_OPEN = "*Open: only you can say.*"
_INTRODUCTION = (
    "These topics follow TRIPOD+AI (Collins et al., BMJ 2024;385:e078378), in feddg's own words. "
    "They do not replace its checklist, which a journal will ask for."
)


def methods_text(records: Sequence[Record]) -> str:
    """Return the Markdown, from the runs of one experiment that each left a site out."""
    rows = [f"| {topic} | {markdown_text(text) if text else _OPEN} |" for topic, text in _checklist(records).items()]
    parts = _data, _validation, _model, _threshold, _statistics, _software
    paragraph = " ".join(filter(None, (part(records) for part in parts)))
    blocks = ["# Methods", markdown_text(paragraph), "## Reporting checklist", _INTRODUCTION]
    return "\n\n".join([*blocks, "\n".join(["| Topic | This study |", "| --- | --- |", *rows])]) + "\n"


def _checklist(records: Sequence[Record]) -> dict[str, str]:
    first, metric = records[0], estimates.lead_metric(records)
    sites = [f"{site} {interval_text(each)}" for site, each in estimates.by_site(records, metric).items()]
    subgroups = findings_of(records)
    columns = listed(list(dict.fromkeys(each.column for each in subgroups)))
    copies = sum(run.copies_left_out for run, *_ in estimates.site_runs(records).values())
    left_out = [
        f"{counted(len(first.skipped), 'image')} could not be read",
        f"{copies} were left out of a score as copies of another site's",
    ]
    evens = "weighed alike" if first.settings.select_by in ("balanced_accuracy", "macro_f1") else "not reweighted"
    return {
        "Purpose, users and place in care": "",
        "Sources of the data": _data(records),
        "Dates, setting and eligibility": "",
        "The outcome to predict": f"One of these classes for each image: {', '.join(first.classes)}.",
        "How the labels were established, and any blinding": "",
        "Inputs and their preparation": "One image, resized to a square. No other variable.",
        "Why the sample has this size": "",
        "Missing and excluded data": f"{listed(left_out)}.",
        "Model and its tuning": _model(records),
        "Uneven classes": f"Classes were {evens} in training and selection.",
        "Validation": _validation(records),
        "Output and threshold": f"A probability for each class. {_threshold(records)}",
        "Measures and their uncertainty": _statistics(records),
        "Performance": " ".join(
            [asked.lead(records), *(each.sentence for each in headlines(records)[:2]), *asked.details(records)]
        ),
        "Differences between sites": f"The {METRIC_NAMES[metric]} in percent: {'; '.join(sites)}." if sites else "",
        "Fairness": " ".join([f"Scores were compared by {columns}.", *asked.subgroup_sentences(subgroups)])
        if subgroups
        else "",
        "Limits that feddg knows of": " ".join(
            f"{note[0].upper()}{note[1:].rstrip('.')}." for note in [*run_notes(records), *first.warnings]
        ),
        "Software": _software(records),
        "Characteristics of the participants": "",
        "Ethics, consent, funding and conflicts of interest": "",
        "Protocol, registration, and access to data and code": "",
        "Involvement of patients and the public": "",
    }


def _data(records: Sequence[Record]) -> str:
    first, runs = records[0], estimates.site_runs(records)
    sites = [f"{site} ({counted(own[0].n_test, 'image')})" for site, own in runs.items()]
    count = len({first.held_out, *first.sources})
    return (
        f"We used images of {len(first.classes)} classes from {count} sites, and scored models at {', '.join(sites)}."
    )


def _validation(records: Sequence[Record]) -> str:
    first, seeds = records[0], len({record.seed for record in records})
    split = first.settings.split
    is_grouped = any(record.by_group for record in records)
    held = (
        "the published validation lists"
        if split.kind == "published"
        else f"{split.validation:.0%} of each training site's images"
    )
    together = f", with each {first.group_unit}'s images on one side" if is_grouped else ""
    return (
        f"Each of those sites was left out in turn, with {counted(seeds, 'seed')}, and had no part in training or "
        f"selection. Models were selected by {first.settings.select_by.replace('_', ' ')} on {held}{together}."
    )


def _model(records: Sequence[Record]) -> str:
    first = records[0]
    how = (
        "on the pooled images"
        if first.settings.clients.pooled
        else "at each site alone"
        if first.settings.clients.alone
        else "by federated learning"
    )
    settings = dict.fromkeys(
        f"{' + '.join([run.settings.aggregator, *run.settings.components])} on {describe_setting(run)}"
        for run in records
    )
    sentences = [f"Models were trained {how} ({'; '.join(settings)})."]
    if first.pretrained:
        sentences.append(
            f"They started from the pretrained {listed(sorted({name for run in records for name in run.pretrained}))}."
        )
    if first.choice:
        rules = listed(list(dict.fromkeys(run.choice.rule for run in records if run.choice)), "or")
        sentences.append(f"Each fold's training sites decided on its model by {rules}.")
    if decided := dict.fromkeys(each.what.lower() for run in records for each in run.decisions):
        sentences.append(f"Fixed rules on the training sites' images settled the rest: {'; '.join(decided)}.")
    if search := first.search:
        sentences.append(
            f"Each fold tuned by {search.sampler} search of {len(search.trials)} trials, for {search.rule}."
        )
    if privacy := first.privacy:
        sentences.append(
            f"Training was differentially private for each {privacy.unit}, "
            f"at ε = {privacy.epsilon:g} and δ = {privacy.delta:g}."
        )
    return " ".join(sentences)


def _threshold(records: Sequence[Record]) -> str:
    if not (question := records[0].question):
        return ""
    return (
        f'Each model\'s threshold for "{question.positive}" was set for {question.target} on its own validation images.'
    )


def _statistics(records: Sequence[Record]) -> str:
    first = records[0]
    alike = f", widened by the design effect of {first.group_units}" if any(run.by_group for run in records) else ""
    return (
        f"The main measure was the {METRIC_NAMES[estimates.lead_metric(records)]}, as the mean of sites, "
        f"with 95% Wilson intervals{alike}. "
        f"The {estimates.RANGE_LEVEL}% range for a new site is a posterior predictive interval, with "
        "a prior standard deviation between sites of 0.1 on the arcsine scale that has the weight of four sites."
    )


def _software(records: Sequence[Record]) -> str:
    first = records[0]
    libraries = "".join(f", {name} {first.versions[name]}" for name in ("python", "torch") if name in first.versions)
    return f"We used feddg ({first.commit}{libraries})."
