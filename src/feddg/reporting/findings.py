"""The tables behind one experiment's answer: by site, by class, by patient, and against its controls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from feddg.metrics.influence import COUNTED, RANKED
from feddg.metrics.intervals import Scores
from feddg.records import estimates
from feddg.records.record import Record
from feddg.records.series import Series
from feddg.records.subgroups import by_seed, findings_of, rates_at_threshold
from feddg.reporting import controls
from feddg.reporting.panels import Cell, Panel, Table
from feddg.reporting.statistics import MISSING, count_text, difference_text, heading, interval_text, listed

RULE = (
    "In percent, with 95% intervals, at a site that the model had not seen and the round chosen on source validation."
)
_ALL = "All images"
_MEANS = ("Mean", "Ours, on the same sites", "Ours less this")

Rows = list[list[str]]


@dataclass(frozen=True)
class Findings:
    series: Series
    # Its records, each with the controls that there are for it.
    records: list[Record]

    @property
    def metric(self) -> str:
        return estimates.lead_metric(self.records)

    @property
    def unit(self) -> str:
        return self.records[0].group_unit

    def tables(self, others: Sequence[Series]) -> dict[str, Table]:
        made = (
            self.question(),
            self.subgroups(),
            self.metrics(),
            self.classes(),
            self.rates(specificity=False),
            self.rates(specificity=True),
            self.groups(),
            self.controls(),
            self.differences(others),
            self.choice(),
            self.decided(),
            self.adapted(),
        )
        return {table.name: table for table in made if table.panels[0].rows}

    def question(self) -> Table:
        question, rows = self.records[0].question, []
        sites = estimates.site_runs(self.records) if question else {}
        for site, runs in [*sites.items(), (_ALL, self.records)] if len(sites) > 1 else sites.items():
            number = self.records[0].classes.index(question.positive if question else "")
            rates, seeds = rates_at_threshold(by_seed(runs), number), estimates.pooled_by_seed(runs)
            area = estimates.over_seeds(each.against_the_rest(number, "auroc") for each in seeds)
            threshold = (
                f"{runs[0].threshold:.3g}" if runs is not self.records and runs[0].threshold is not None else MISSING
            )
            scores = map(interval_text, (rates.sensitivity, rates.specificity, area))
            rows.append([site, *scores, f"{rates.positives:,}", f"{rates.negatives:,}", threshold])
        headings = ["Site", "Sensitivity", "Specificity", "AUROC", "Images of the class", "Other images", "Threshold"]
        note = "Each site's threshold is that of the model trained without it, set on that model's validation images."
        return self._table("question", f'Finding "{question.positive}"' if question else "", headings, rows, note)

    def subgroups(self) -> Table:
        rows = []
        for each in findings_of(self.records):
            rates = (each.at_threshold.sensitivity, each.at_threshold.specificity) if each.at_threshold else ()
            scores = map(interval_text, (each.balanced_accuracy, *rates))
            verdict = f"{each.verdict} in {listed(each.worse_in)}" if each.worse_in else each.verdict
            rows.append([f"{each.column}: {each.value}", verdict, f"{each.images:,}", *scores])
        at_threshold = ["Sensitivity", "Specificity"] if self.records[0].question else []
        note = (
            "Over all sites. A group does worse if the interval of its difference from the other images excludes zero, "
            "on the classes that both have five images of. Among many groups, one may do so by chance, or because its "
            "images come from a harder site."
        )
        headings = ["Subgroup", "Finding", "Images", "Balanced accuracy", *at_threshold]
        return self._table("subgroups", "Subgroups", headings, rows, note)

    def metrics(self) -> Table:
        note = (
            "Balanced accuracy, macro F1, AUROC and average precision count each of a site's classes equally, so a "
            "site with one class has none. Calibration error is of the raw confidence, before a bundle calibrates it."
        )
        names = list(dict.fromkeys((self.metric, *COUNTED, *RANKED, "ece")))
        rows = _by_site(self.records, names)
        return self._table("metrics", "Each site", ["Site", "Images", *map(heading, names)], rows, note)

    def groups(self) -> Table:
        units = self.records[0].group_units
        note = f"Each {self.unit} is called by the mean of its images' probabilities, once for each class among them."
        names = list(dict.fromkeys((self.metric, *COUNTED, *RANKED)))
        # Where every image stands alone, the scores are those of the table by site.
        is_grouped = any(record.by_group for record in self.records)
        rows = _by_site(estimates.by_group(self.records), names, f"All {units}") if is_grouped else []
        return self._table("groups", f"By {self.unit}", ["Site", units.capitalize(), *map(heading, names)], rows, note)

    def classes(self) -> Table:
        seeds, rows = estimates.pooled_by_seed(self.records), []
        for number, name in enumerate(self.series.first.classes):
            rates = [_rate(seeds, number, specificity) for specificity in (False, True)]
            areas = [estimates.over_seeds(each.against_the_rest(number, area) for each in seeds) for area in RANKED]
            rows.append([name, *rates, *map(interval_text, areas)])
        headings = ["Class", "Sensitivity", "Specificity", *map(heading, RANKED)]
        return self._table("classes", "Each class", headings, rows, "Each class against the rest, over all sites.")

    def rates(self, *, specificity: bool) -> Table:
        name = "specificity" if specificity else "sensitivity"
        sites = {site: list(map(Scores.of, runs)) for site, runs in estimates.site_runs(self.records).items()}
        classes = self.series.first.classes
        rows = [
            [label, *(_rate(seeds, number, specificity) for seeds in sites.values())]
            for number, label in enumerate(classes)
            # Of two classes, one's specificity is the other's sensitivity.
            if len(sites) > 1 and (len(classes) > 2 or not specificity)
        ]
        note = (
            f"The share of {'other images that were not called' if specificity else 'its images that were called'} so."
        )
        return self._table(name, f"Each class's {name} at each site", ["Class", *sites], rows, note)

    def controls(self) -> Table:
        records, metric = self.records, self.metric
        sites = list(estimates.by_site(records, metric))
        sources = controls.sites_alone(records)
        rivals: dict[str, estimates.Rivals] = {f"{site} alone": partial(controls.alone, site=site) for site in sources}
        if not self.series.first.settings.clients.alone:
            rivals |= {"A site alone, on average": controls.alone, "Sources pooled": controls.pooled}
        ours = {site: each.value for site, each in estimates.by_site(records, metric).items()}
        rivals = {"Always the commonest class": lambda run: controls.always_majority([run], records), **rivals}
        rows = [[self.series.label, *_across(sites, ours), "", ""]]
        rows += [self._against(label, sites, each) for label, each in rivals.items()]
        without = sorted({name for record in records if record.controls for name in record.controls.without})
        note = f"{heading(metric)}, with a row for each model and a column for each site that it is scored on. "
        note += "A site's own model is not scored there, so each mean stands beside ours on the same sites."
        note += f" The controls train without {', '.join(without)}." if without else ""
        headings = ["Model", *sites, *_MEANS]
        return self._table("controls", "Controls", headings, [row for row in rows if row and sites], note)

    def differences(self, others: Sequence[Series]) -> Table:
        sites, rows = list(estimates.by_site(self.records, self.metric)), []
        rivals = [each for each in others if each is not self.series and each.first.data == self.series.first.data]
        for other in rivals:
            if row := self._against(other.label, sites, partial(_on_the_same_images, other.records)):
                rows.append(row)
        note = (
            f"{heading(self.metric)} of each other experiment, and {self.series.label} less that, on the same images."
        )
        note += " Picking the best of these makes its estimate too good."
        table = self._table("differences", "Other experiments", ["Experiment", *sites, *_MEANS], rows, note)
        (panel,), notes = table.panels, {each.label: each.notes() for each in rivals}
        for cells in panel.rows:
            cells[-1] = Cell(panel.cite([*self.series.notes(), *notes[cells[0].text]]))
        return table

    def choice(self) -> Table:
        choices = [(record, record.choice) for record in self.records if record.choice]
        names = list(dict.fromkeys(each.experiment for _, choice in choices for each in choice.tried))
        rows, remarks = [], []
        for record, choice in choices:
            scores = {each.experiment: each.score for each in choice.tried}
            rows.append([self._run_label(record), choice.chosen, *(_number(scores.get(name)) for name in names)])
            remarks += [f"{each.experiment} was not used, as {each.why}." for each in choice.skipped]
        note = " ".join(dict.fromkeys(remarks))
        rule = "Each kind of model's score (%) on the training sites alone."
        return self._table("choice", "What was tried", ["Without", "Chosen", *names], rows, note, rule)

    def decided(self) -> Table:
        reasons = defaultdict[tuple[str, str], dict[str, str]](dict)
        for record in self.records:
            for each in record.decisions:
                reasons[each.what, each.value][record.held_out] = each.why
        order, sites = list(dict.fromkeys(what for what, _ in reasons)), {record.held_out for record in self.records}
        rows = []
        for (what, value), own in sorted(reasons.items(), key=lambda pair: order.index(pair[0][0])):
            site, why = next(iter(own.items()))
            example = why if len(set(own.values())) == 1 else f"without {site}, for one, {why}"
            rows.append([what, value, "each in turn" if len(own) == len(sites) > 1 else ", ".join(own), example])
        rule = "By fixed rules, from each run's training sites alone."
        return self._table("decided", "What was decided", ["Setting", "Decided", "Without", "Why"], rows, "", rule)

    def adapted(self) -> Table:
        rows = [
            [
                self._run_label(record),
                *(
                    _number(way.get(self.metric) if way else None)
                    for way in (adapted.before, adapted.unlabelled, adapted.labelled)
                ),
                str(adapted.per_class),
                str(adapted.draws),
            ]
            for record in self.records
            if (adapted := record.adapted)
        ]
        headings = ["Site", "Before", "With unlabelled images", "With labelled images", "Labelled, a class", "Draws"]
        note = (
            "These models have seen images of the site, so their scores are not those of an unseen one. All three are "
            "on the images that were not given with labels, so Before differs from the site's own score."
        )
        rule = f"{heading(self.metric)} (%), from the round chosen on source validation."
        return self._table("adapted", "After feddg adapt", headings, rows, note, rule)

    def _against(self, label: str, sites: Sequence[str], rivals: estimates.Rivals) -> list[str]:
        if not (found := estimates.difference(self.records, rivals, self.metric)):
            return []
        gap = difference_text(found.estimate) + ("" if found.paired else " not paired")
        return [label, *_across(sites, found.theirs_by_site), _number(found.theirs + found.estimate.value), gap]

    def _run_label(self, record: Record) -> str:
        return (
            f"{record.held_out}, seed {record.seed}"
            if len({each.seed for each in self.records}) > 1
            else record.held_out
        )

    def _table(self, name: str, title: str, headings: list[str], rows: Rows, note: str, rule: str = RULE) -> Table:
        panel = Panel(self.series.dataset, [("", heading) for heading in (*headings, "Notes")])
        cited = Cell(panel.cite(self.series.notes()))
        panel.rows = [[*map(Cell, row), cited] for row in rows]
        return Table(name, f"{title}: {self.series.label} on {self.series.dataset}", f"{rule} {note}", [panel])


def _by_site(records: Sequence[Record], metrics: Sequence[str], whole: str = _ALL) -> Rows:
    runs = estimates.site_runs(records)
    columns = [estimates.by_site(records, metric) for metric in metrics]
    rows = [
        [site, f"{own[0].n_test:,}", *(interval_text(column.get(site)) for column in columns)]
        for site, own in runs.items()
    ]
    if len(runs) > 1:
        means = [estimates.mean_of_independent(list(column.values())) for column in columns]
        seeds = estimates.pooled_by_seed(records)
        pooled = [estimates.over_seeds(each.estimate(metric) for each in seeds) for metric in metrics]
        rows.append(["Mean of sites", "", *map(interval_text, means)])
        rows.append([whole, f"{sum(own[0].n_test for own in runs.values()):,}", *map(interval_text, pooled)])
    return rows


def _rate(seeds: Sequence[Scores], number: int, specificity: bool) -> str:
    rate = estimates.rate(seeds, number, specificity=specificity)
    return f"{interval_text(rate)} {count_text(*estimates.counts(seeds, number)[specificity])}" if rate else MISSING


def _on_the_same_images(theirs: Sequence[Record], record: Record) -> list[Record]:
    """Return their run of the same seed, or else all of their seeds."""
    there = [run for run in theirs if (run.held_out, run.n_test) == (record.held_out, record.n_test)]
    return [run for run in there if run.seed == record.seed] or there


def _across(sites: Sequence[str], values: Mapping[str, float]) -> list[str]:
    return [*(_number(values.get(site)) for site in sites), _number(fmean(values.values()) if values else None)]


def _number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1f}"
