"""The tables of a study: methods against a baseline, with their ranks and costs, and what each search chose."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from feddg import params
from feddg.evaluation.records import Record, file_safe
from feddg.reporting.comparable import precision
from feddg.reporting.panels import Cell, Panel, Table
from feddg.reporting.series import Measure, Series, find_series, score, summary_metric
from feddg.reporting.statistics import METRIC_NAMES, MISSING, error_text, holm, paired_p, paired_text
from feddg.reporting.variants import term

_NOTE = (
    "Measured: {} (%) on the held-out domain at the round chosen on source validation, as mean ± standard error "
    "over n seeds. Avg and the mean rank are over the domains that all rows have. The difference and Student's test "
    "are of Avg, paired by seed, and need three seeds; p allows for the number of rows (Holm). Both count the chance "
    "in training alone, not that in the images or the domains. Minutes of training, on the hardware in the records, "
    "and MB sent both ways are means for one run, without any search."
)


def study_tables(series: Sequence[Series]) -> list[Table]:
    tables = []
    for dataset in dict.fromkeys(each.dataset for each in series):
        own, name = [each for each in series if each.dataset == dataset], file_safe(dataset)
        if rivals := rivals_among(own):
            rows = {each.label: each for each in rivals}
            table = _table([_panel(dataset, rows, rivals[0], summary_metric(rivals))], rivals)
            tables.append(replace(table, name=f"comparison_{name}", title=f"Against {rivals[0].label} on {dataset}"))
        if searched := [each for each in own if each.first.get("search")]:
            note = "Chosen from the source sites alone. The first trial is the experiment's own setting."
            tables.append(Table(f"search_{name}", f"What each search chose on {dataset}", note, [_chosen(searched)]))
    return tables


def rivals_among(series: Sequence[Series]) -> list[Series]:
    """Of one data set, the baseline first: FedAvg if it is there. None of a profile that ranks nothing."""
    rivals = [each for each in series if not each.first["caveat"]]
    baseline = min(rivals, key=lambda each: (not each.is_plain_fedavg, each.name != "fedavg"), default=None)
    return sorted(rivals, key=lambda each: each is not baseline) if len(rivals) > 1 else []


def compared(table: params.Table, by_dataset: Sequence[Sequence[Series]]) -> Table:
    """The user's own, which has a baseline."""
    panels, shown = [], list[Series]()
    for series in filter(None, by_dataset):
        found = {name: m[0] if len(m := find_series(name, series)) == 1 else None for name in table.labelled.values()}
        shown += (own := list(filter(None, found.values())))
        rows = {label: found[name] for label, name in table.labelled.items()}
        panels.append(_panel(series[0].dataset, rows, found[table.baseline], summary_metric(own or series)))
    return _table(panels, shown)


def shared_domains(series: Sequence[Series], measure: Measure) -> list[str]:
    return [d for first in series[:1] for d in first.domains if all(each.by_seed(d, measure) for each in series)]


def averages(series: Series, domains: Sequence[str], measure: Measure) -> dict[int, float]:
    """For each seed that has all of `domains`."""
    columns = [series.by_seed(domain, measure) for domain in domains]
    seeds = [seed for first in columns[:1] for seed in first if all(seed in column for column in columns)]
    return {seed: fmean(column[seed] for column in columns) for seed in seeds}


def mean_ranks(scores: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """From each row's score in each domain. The best has rank 1, and equals share theirs."""
    columns = list(zip(*scores.values(), strict=True))
    return {
        name: fmean(
            sum(v > own for v in column) + (column.count(own) + 1) / 2 for own, column in zip(row, columns, strict=True)
        )
        for name, row in scores.items()
        if row
    }


def _table(panels: list[Panel], shown: Sequence[Series]) -> Table:
    metrics = {summary_metric([each for each in shown if each.dataset == one.dataset]) for one in shown}
    by_dataset = "accuracy, or what each data set's summary gives"
    return Table("", "", _NOTE.format(METRIC_NAMES[metrics.pop()] if len(metrics) == 1 else by_dataset), panels)


def _panel(dataset: str, rows: Mapping[str, Series | None], baseline: Series | None, metric: str) -> Panel:
    shown, measure = {label: each for label, each in rows.items() if each}, partial(score, metric)
    domains = sorted({run["held_out"] for each in shown.values() for run in each.records})
    shared = shared_domains(list(shown.values()), measure)
    means = {label: averages(each, shared, measure) for label, each in shown.items()}
    ranked = {label: each for label, each in shown.items() if not each.first["caveat"]}
    ranks = mean_ranks({label: [fmean(s.by_seed(d, measure).values()) for d in shared] for label, s in ranked.items()})
    pairs = {label: _pairs(each, baseline, shared, measure) for label, each in ranked.items()}
    chances = holm({label: p for label in pairs if (p := paired_p(means[label], pairs[label])) is not None})
    average = f"Avg of {', '.join(shared)} only" if 0 < len(shared) < len(domains) else "Avg"
    headings = ("Method", *domains, average, "n", "Avg − baseline [95%]", "p", "Rank", "Minutes", "MB sent", "Notes")
    panel = Panel(dataset, [("", heading) for heading in headings])
    for label, each in rows.items():
        if each is None:
            panel.rows.append(
                [Cell(label), *[Cell("")] * (len(headings) - 2), Cell("not run, or has several variants")]
            )
            continue
        values = [*(each.by_seed(domain, measure) for domain in domains), means[label]]
        differs = baseline is not None and each.protocol != baseline.protocol
        facts = (
            str(len(means[label])),
            "baseline" if each is baseline else paired_text(means[label], pairs.get(label, {})),
            MISSING if label not in chances else "< 0.001" if chances[label] < 0.001 else f"{chances[label]:.3f}",
            f"{ranks[label]:.2f}" if label in ranks else MISSING,
            f"{each.mean(_minutes):,.1f}" if each.mean(_minutes) else MISSING,
            f"{each.mean(lambda run: sum(run['bytes'].values())) / 1e6:,.1f}",
            panel.cite(each.notes() + ["it differs from the baseline in more than the method"] * differs),
        )
        scores = [Cell(error_text(by_seed.values()), anchor=each.anchor * bool(by_seed)) for by_seed in values]
        panel.rows.append([Cell(label), *scores, *map(Cell, facts)])
    return panel


def _pairs(series: Series, baseline: Series | None, domains: Sequence[str], measure: Measure) -> dict[int, float]:
    """The baseline's average for each seed that both ran on the same data in the same precisions."""
    if baseline is None or baseline is series or baseline.first["data"] != series.first["data"]:
        return {}

    def precisions(each: Series, seed: int) -> list[str]:
        return [precision(run) for run in each.records if run["seed"] == seed and run["held_out"] in domains]

    theirs = averages(baseline, domains, measure)
    return {seed: value for seed, value in theirs.items() if precisions(baseline, seed) == precisions(series, seed)}


def _minutes(run: Record) -> float:
    return sum(point.get("seconds", 0) for point in run["curve"]) / 60


def _chosen(series: Sequence[Series]) -> Panel:
    headings = ("Method", "Without", "Values", "Trial", "Its score", "The first's", "Diverged", "Notes")
    panel = Panel(series[0].dataset, [("", heading) for heading in headings])
    for each in series:
        for domain, search in {run["held_out"]: run["search"] for run in each.records}.items():
            trials, best = search["trials"], search["trials"][search["chosen"]]
            values = ", ".join(term(key.removeprefix("options."), value) for key, value in best["values"].items())
            scores = [MISSING if trial["score"] is None else f"{trial['score']:.1f}" for trial in (best, trials[0])]
            counts = f"{search['chosen'] + 1} of {len(trials)}", str(sum(trial["score"] is None for trial in trials))
            cited = panel.cite([f"{search['sampler']} search with seed {search['seed']}, for {search['rule']}"])
            panel.rows.append(
                list(map(Cell, (each.label, domain, values or MISSING, counts[0], *scores, counts[1], cited)))
            )
    return panel
