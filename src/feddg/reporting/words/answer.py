"""The answer in plain sentences: will it work at a new site, how sure is that, and was federating worth it?"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import numpy as np

from feddg.core.text import counted
from feddg.metrics.intervals import Estimate, Scores
from feddg.metrics.scored import Metrics
from feddg.metrics.summary import is_uneven
from feddg.records import estimates
from feddg.records.record import Record
from feddg.records.series import run_notes
from feddg.records.subgroups import findings_of
from feddg.reporting import controls
from feddg.reporting.statistics import METRIC_NAMES, MOST_LISTED, count_text, listed, signed
from feddg.reporting.words import question
from feddg.reporting.words.headlines import headlines

_FEW_IMAGES, _FEW_AT_A_SITE, _FEW_SITES = 30, 5, 5
# Adapting counts as harmful where it costs more points than this.
_HARM = 1


def answer(records: Sequence[Record], *, notes: bool = True) -> list[str]:
    """Return paragraphs of plain text, from the runs of one experiment that each left a site out.

    `notes` adds the records' own, for a place that has no table to carry them.
    """
    if not records:
        return []
    opening = [question.lead(records), *(f"{each.heading} {each.sentence}" for each in headlines(records))]
    return [*filter(None, opening), *details(records, notes=notes)]


def details(records: Sequence[Record], *, notes: bool = True) -> list[str]:
    """Return the paragraphs that follow the question and the four answers."""
    metric, everywhere = estimates.lead_metric(records), estimates.pooled_by_seed(records)
    paragraphs = [
        question.details(records),
        question.subgroup_sentences(findings_of(records)),
        _against_the_majority(records, everywhere),
        [*_by_class(records[0].classes, everywhere), *_by_group(records)],
        [*_sites(records, metric), *_missing_classes(records), *_copies(records)],
        [*_few_images(records, everywhere[0]), *_thin_classes(records, everywhere), *_seeds(records)],
        _controls(records, metric),
        choice(records),
        _adapting(records, metric),
        [f"Note: {note.rstrip('.')}." for note in (records[0].caveat, *run_notes(records)) if note and notes],
    ]
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def _against_the_majority(records: Sequence[Record], seeds: Sequence[Scores]) -> list[str]:
    classes, simple = records[0].classes, controls.always_majority(records)
    said = {classes[controls.majority_class(record, records)] for record in records}
    what = f'"{min(said)}"' if len(said) == 1 else "the sources' commonest class"
    sentences = [
        f"Of the images it got {_right(seeds)} right, "
        f"where always saying {what} gets {_right(estimates.pooled_by_seed(simple))}."
    ]
    ours, chance = (estimates.across_sites(each, "balanced_accuracy") for each in (records, simple))
    if ours and chance and is_uneven(seeds[0].summary.totals):
        sentences.append(
            "The classes are uneven, so plain accuracy says little: with each class counting equally, "
            f"it scores {ours.value:.1f}% and that rule {chance.value:.1f}%."
        )
    return sentences


def _by_class(classes: Sequence[str], seeds: Sequence[Scores]) -> list[str]:
    summary = seeds[0].summary
    if summary.has_one_class:
        return []
    found = {number: rate for number in range(len(classes)) if (rate := estimates.rate(seeds, number))}
    if len(classes) > 2 and all(rate.value == 100 for rate in found.values()):
        return ["It made no error in any class."]
    # Of two classes, the rarer is the one that is looked for.
    number = int(summary.totals.argmin()) if len(classes) == 2 else min(found, key=found.__getitem__)
    (hits, own), (spared, others) = estimates.counts(seeds, number)
    name, specificity = f'"{classes[number]}"', estimates.rate(seeds, number, specificity=True)
    assert specificity is not None
    start = "It found" if len(classes) == 2 else f"Its weakest class is {name}: it found"
    return [
        f"{start} {count_text(hits, own)} {name} images, a sensitivity of {_percent(found[number])}.",
        f"It wrongly called {count_text(others - spared, others)} other images {name}, "
        f"a specificity of {_percent(specificity)}.",
    ]


def _by_group(records: Sequence[Record]) -> list[str]:
    if not any(record.by_group for record in records):
        return ["Intervals take images as independent: with several of one patient, they are too narrow."]
    cases, unit = estimates.pooled_by_seed(estimates.by_group(records)), records[0].group_unit
    return [f"By {unit}, it got {_right(cases)} right.", f"All intervals allow for one {unit}'s images being alike."]


def _sites(records: Sequence[Record], metric: str) -> list[str]:
    sites = estimates.by_site(records, metric)
    if len(sites) < 2:
        return []
    worst, best = (pick(sites, key=sites.__getitem__) for pick in (min, max))
    sentences = [
        f"The worst site was {worst}, at {_percent(sites[worst])}, and the best {best}, at {sites[best].value:.1f}%."
        if sites[worst].value < sites[best].value
        else f"Every site scored {sites[worst].value:.1f}%."
    ]
    rests = (
        f"{len(sites)} sites are few, so the range for a new one rests mostly on"
        if len(sites) < _FEW_SITES
        else "The range for a new site also draws on"
    )
    return [*sentences, f"{rests} the assumption that sites differ by about 10 points, and by less near 100%."]


def _missing_classes(records: Sequence[Record]) -> list[str]:
    sentences, partial = [], []
    for site, runs in estimates.site_runs(records).items():
        confusion, classes = np.mean([run.selected.confusion for run in runs], axis=0), runs[0].classes
        present = confusion.sum(axis=1) > 0
        absent = listed([f'"{name}"' for name, is_there in zip(classes, present, strict=True) if not is_there], "or")
        if present.sum() == 1:
            right = count_text(confusion.trace(), confusion.sum())
            sentences.append(
                f"{site} has no {absent} image, so it has no score and is not in the mean: "
                f'{right} of its "{classes[present.argmax()]}" images were called so.'
            )
        elif not present.all():
            partial.append(f"{site} has no {absent}")
    if (more := len(sentences) - MOST_LISTED) > 0:
        sentences[MOST_LISTED:] = [f"So it is with {counted(more, 'more site')}."]
    return [*sentences, f"A site is scored on the classes that it has: {listed(partial)}."] if partial else sentences


def _copies(records: Sequence[Record]) -> list[str]:
    sites = estimates.site_runs(records).items()
    counts = [f"{count:,} at {site}" for site, (run, *_) in sites if (count := run.copies_left_out)]
    return [f"Images that a source site also has are left out of the score: {listed(counts)}."] if counts else []


def _few_images(records: Sequence[Record], everywhere: Scores) -> list[str]:
    totals = zip((everywhere.summary.totals // records[0].models).tolist(), records[0].classes, strict=True)
    classes = [f'{count} of "{name}"' for count, name in sorted(totals) if 0 < count < _FEW_IMAGES]
    small, few_groups = [], []
    for site, (record, *_) in estimates.site_runs(records).items():
        sampling = record.sampling
        if record.n_test < _FEW_IMAGES:
            small.append(f"{record.n_test} at {site}")
        elif sampling and sampling.grouped and sampling.units < _FEW_IMAGES:
            few_groups.append(f"{sampling.units} at {site}")
    sentences = []
    if classes or small:
        sentences.append(f"There are too few images for a firm figure: only {listed(classes or small)}.")
    if few_groups:
        sentences.append(f"There are few {records[0].group_units}: only {listed(few_groups)}.")
    return sentences


def _thin_classes(records: Sequence[Record], seeds: Sequence[Scores]) -> list[str]:
    """Return the pooled score where a site has a handful of a class, since one lucky image then lifts its mean."""
    sites = estimates.site_runs(records)
    thin = [
        f'{count} "{name}" at {site}'
        for site, (record, *_) in sites.items()
        for name, total in zip(record.classes, record.selected.totals, strict=True)
        if 0 < (count := total // record.models) < _FEW_AT_A_SITE
    ]
    pooled = estimates.over_seeds(each.estimate("balanced_accuracy") for each in seeds)
    if not thin or not pooled or len(sites) < 2:
        return []
    return [
        f"A class counts fully at a site that has a handful of it ({listed(thin)}); "
        f"over all sites' images together, the balanced accuracy is {_percent(pooled)}."
    ]


def _seeds(records: Sequence[Record]) -> list[str]:
    sites = estimates.site_runs(records).values()
    if (seeds := max(map(len, sites))) == 1:
        return []
    if all(run.selected == runs[0].selected for runs in sites for run in runs):
        return [f"All {seeds} seeds gave the same result, which makes it no more certain: they score the same images."]
    return [f"Scores and counts are means over {seeds} seeds, whose spread is in the intervals."]


def _controls(records: Sequence[Record], metric: str) -> list[str]:
    sentences = []
    if not records[0].settings.clients.alone and (gain := estimates.difference(records, controls.alone, metric)):
        better = sum(gap > 0 for gap in gain.by_site.values())
        sentences.append(
            f"A source site training alone scores {gain.theirs:.1f}% on average, so together they change the "
            f"{METRIC_NAMES[metric]} by {_points(gain)}, "
            f"with a gain at {better} of {counted(len(gain.by_site), 'site')}."
        )
        sites = controls.sites_alone(records)
        gains = {site: estimates.difference(records, partial(controls.alone, site=site), metric) for site in sites}
        if strong := [site for site, own in gains.items() if own and own.estimate.value <= 0]:
            sentences.append(f"Training at {listed(strong, 'or')} alone did as well or better.")
    if gap := estimates.difference(records, controls.pooled, metric):
        sentences.append(
            f"Pooling all source images in one place scores {gap.theirs:.1f}%; federating differs by {_points(gap)}."
        )
    return sentences


def choice(records: Sequence[Record]) -> list[str]:
    """Return sentences on which model the runs chose, and why."""
    if not (choices := [record.choice for record in records if record.choice]):
        return []
    chosen = Counter(each.chosen for each in choices)
    picks = [f"{name} in {count} of {counted(chosen.total(), 'run')}" for name, count in chosen.most_common()]
    rules = listed(list(dict.fromkeys(each.rule for each in choices)), "or")
    return [
        f"Each run's training sites alone decided on its model, by {rules}. That was {listed(picks)}.",
        "The site that it is scored at had no say, so the scores cover this choice.",
    ]


def _adapting(records: Sequence[Record], metric: str) -> list[str]:
    adapted, gains, harms = [(record.held_out, record.adapted) for record in records if record.adapted], [], []
    for way in ("unlabelled", "labelled"):
        known = [
            (site, before, after)
            for site, each in adapted
            if (before := each.before.get(metric)) is not None
            and (after := (getattr(each, way) or Metrics()).get(metric)) is not None
        ]
        if known:
            given = f"{adapted[0][1].per_class} labelled images a class" if way == "labelled" else "unlabelled images"
            gains.append(
                f"from {fmean(each[1] for each in known):.1f}% to {fmean(each[2] for each in known):.1f}% with {given}"
            )
            if harmed := [f"{site} ({old:.1f}% to {new:.1f}%)" for site, old, new in known if new < old - _HARM]:
                harms.append(f"With {way} images it did harm at {listed(harmed)}.")
    if not gains:
        return []
    return [
        f"`feddg adapt` with images of the new site took the {METRIC_NAMES[metric]} {listed(gains)}.",
        *harms,
        "Those scores leave out the images that it was given, so they start from other figures than the sites' own. "
        "They have no interval, and a rare class can move them far.",
    ]


def _percent(estimate: Estimate) -> str:
    return f"{estimate.value:.1f}% ({estimate.low:.1f} to {estimate.high:.1f})"


def _points(difference: estimates.Difference) -> str:
    value, low, high = map(signed, difference.estimate)
    return f"{value} points ({low} to {high}, {'paired' if difference.paired else 'not paired'})"


def _right(seeds: Sequence[Scores]) -> str:
    hits, images = fmean(each.summary.confusion.trace() for each in seeds), seeds[0].summary.images
    return f"{count_text(hits, images)} ({100 * hits / images:.1f}%)"
