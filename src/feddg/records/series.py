"""Groups records into series: the runs that one row of a table may average."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from feddg.core.files import digest
from feddg.core.text import counted, file_safe
from feddg.metrics.summary import is_uneven
from feddg.records import comparable
from feddg.records.estimates import lead_metric
from feddg.records.record import Facts, Record
from feddg.records.variants import Traits, differences, fits, term, traits_of, variant_labels
from feddg.settings.params import AUTO

# experiment -> data set -> what its records should now have: `setting`, `method_version` and maybe `data`
Current = Mapping[str, Mapping[str, Mapping[str, str]]]

Measure = Callable[[Record], float | None]

_MOST_WARNINGS = 3


def accuracy(record: Record) -> float:
    return record.selected.accuracy


def score(metric: str, record: Record) -> float | None:
    """Return the record's metric. A site with one class has none."""
    return None if record.has_one_class else record.selected.get(metric)


@dataclass(frozen=True)
class Series:
    """One experiment on one data set, at one setting and version of the method, and one precision for each domain."""

    # The experiment's name, or `experiment@key` for any variant but the current one.
    name: str
    records: list[Record]
    # The variant's hash. Runs that repeat a domain in another precision have `-fp32` or `-bf16` after it.
    key: str
    traits: Traits
    # If the experiment has other variants: what sets this one apart, in brief and in full.
    distinction: str = ""
    variant_note: str = ""

    @property
    def experiment(self) -> str:
        return self.first.experiment

    @property
    def is_current(self) -> bool:
        return self.name == self.experiment

    @property
    def label(self) -> str:
        """Return its name for a reader. Unlike `name`, that changes as variants are added."""
        if self.is_current:
            return f"{self.title} ({self.distinction})" if self.distinction else self.title
        return f"{self.title}@{self.distinction or self.key}"

    @property
    def title(self) -> str:
        return "the chosen model" if self.experiment == AUTO else self.experiment

    @property
    def first(self) -> Record:
        return self.records[0]

    @property
    def dataset(self) -> str:
        return self.first.dataset

    @property
    def domains(self) -> list[str]:
        return sorted([*self.first.sources, self.first.held_out])

    @property
    def anchor(self) -> str:
        return f"{file_safe(self.name)}-{file_safe(self.dataset)}"

    @cached_property
    def protocol(self) -> str:
        """Equal for series that differ in nothing but the method, and perhaps in their `precisions`."""
        return digest(sorted(comparable.protocol(self.first).items()))

    def precisions(self, seed: int) -> tuple[tuple[str, str], ...]:
        """Return the precision of that seed's run in each domain."""
        return tuple((run.held_out, run.hardware.precision) for run in self.records if run.seed == seed)

    @property
    def is_uneven(self) -> bool:
        return is_uneven(map(sum, zip(*(run.selected.totals for run in self.records), strict=False)))

    @property
    def is_plain_fedavg(self) -> bool:
        return not self.methods and not self.first.choice

    @property
    def methods(self) -> list[str]:
        """Return the methods that it adds to FedAvg."""
        settings = self.first.settings
        return [name for name in (settings.aggregator, *settings.components) if name != "fedavg"]

    def by_seed(self, domain: str | None, measure: Measure = accuracy) -> dict[int, float]:
        """Return each seed's score. Without a domain, it is the mean over all, for the seeds that have them all."""
        if domain is not None:
            values = {record.seed: measure(record) for record in self.records if record.held_out == domain}
            return {seed: value for seed, value in values.items() if value is not None}
        unscored = {record.held_out for record in self.records if record.has_one_class}
        columns = [self.by_seed(each, measure) for each in self.domains if each not in unscored]
        whole = [seed for first in columns[:1] for seed in first if all(seed in column for column in columns)]
        return {seed: sum(column[seed] for column in columns) / len(columns) for seed in whole}

    def mean(self, measure: Callable[[Record], float]) -> float:
        """Return the mean over all its runs."""
        return sum(map(measure, self.records)) / len(self.records)

    def run_notes(self) -> list[str]:
        """Return the setting and the selection rule, and then all that departs from a paper."""
        notes = [self._setting(), self.variant_note, self.first.caveat, *run_notes(self.records)]
        return [note for note in notes if note]

    def notes(self) -> list[str]:
        """Return the notes on the runs, and then those on the data."""
        skipped = [f"{len(self.first.skipped)} unreadable images were skipped"] if self.first.skipped else []
        warnings = list(dict.fromkeys(warning.rstrip(".") for run in self.records for warning in run.warnings))
        if (more := len(warnings) - _MOST_WARNINGS) > 1:
            warnings[_MOST_WARNINGS:] = [f"{more} more warnings are in the records"]
        return [*self.run_notes(), *skipped, *warnings]

    def _setting(self) -> str:
        if search := self.first.search:
            trials = counted(len(search.trials), "trial")
            return (
                f"tuned for each held-out domain by {search.sampler} search of {trials}, "
                f"for {search.rule}; without {self.first.held_out} that gave {describe_setting(self.first)}"
            )
        if not self.first.choice:
            return describe_setting(self.first)
        folds: dict[str, dict[str, None]] = defaultdict(dict)
        for run in self.records:
            folds[f"{run.choice and run.choice.chosen} ({describe_setting(run)})"][run.held_out] = None
        return "chosen on the sources: " + "; ".join(
            f"{name} without {', '.join(sites)}" for name, sites in folds.items()
        )


def summary_metric(series: Sequence[Series]) -> str:
    """Return the metric that selected these models. Where they differ, uneven classes decide."""
    leads = {lead_metric(each.records) for each in series}
    return leads.pop() if len(leads) == 1 else "balanced_accuracy" if series[0].is_uneven else "accuracy"


def run_notes(records: Sequence[Record]) -> list[str]:
    """Return what must be said wherever these runs' numbers show."""
    private = [
        f"trained with differential privacy for each {privacy.unit}, "
        f"at ε = {privacy.epsilon:g} and δ = {privacy.delta:g}"
        for record in records
        if (privacy := record.privacy) and not any("ε =" in note for note in record.notes)
    ]
    retired = [f"made by an earlier version of {name}: run it again" for record in records for name in record.retired]
    return list(dict.fromkeys([*retired, *private, *(note for record in records for note in record.notes)]))


def group_records(records: Iterable[Record], current: Current) -> list[Series]:
    """Return the series, in the order of `current`. That at an experiment's current setting gets its plain name."""
    groups: dict[tuple[str, str], dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in {record.name: record for record in records}.values():
        groups[record.experiment, record.dataset][record.variant].append(record)
    order = {experiment: place for place, experiment in enumerate(current)}
    series = []
    for experiment, dataset in sorted(groups, key=lambda group: (order.get(group[0], len(order)), group)):
        found = groups[experiment, dataset]
        main = _main_variant(found, current.get(experiment, {}).get(dataset, {}))
        variants = {key + suffix: runs for key in found for suffix, runs in _by_precision(found[key]).items()}
        series += _named_series(experiment, variants, main)
    return series


def find_series(name: str, series: Sequence[Series]) -> list[Series]:
    """Return the series that a table's row may mean: of all that fit, those nearest to the current variant."""
    experiment, _, wanted = name.partition("@")
    variants = [each for each in series if each.experiment == experiment]
    if not wanted:
        return [each for each in variants if each.is_current]
    current = [each.traits for each in variants if each.is_current]
    fitting = [each for each in variants if each.label == name or fits(wanted, each.key, each.traits)]

    def distance(each: Series) -> tuple[bool, bool, int]:
        return each.label != name, not each.is_current, len(differences(each.traits, current))

    return [each for each in fitting if distance(each) == min(map(distance, fitting))]


def _by_precision(records: list[Record]) -> dict[str, list[Record]]:
    """Return the runs in the latest run's precision, and set the others apart under a suffix."""
    oldest_first = sorted(records, key=lambda record: record.finished)
    latest = {record.held_out: record.hardware.precision for record in oldest_first}
    runs = {(record.held_out, record.seed, record.hardware.precision): record for record in oldest_first}
    parted = defaultdict(list)
    for held_out, seed, precision in sorted(runs):
        parted["" if precision == latest[held_out] else f"-{precision}"].append(runs[held_out, seed, precision])
    return parted


def _named_series(experiment: str, variants: dict[str, list[Record]], main: str | None) -> list[Series]:
    traits = traits_of(variants)
    labels = variant_labels(traits, main)
    series = []
    for key in sorted(variants, key=lambda key: (key != main, key)):
        name, own = experiment if key == main else f"{experiment}@{key}", traits[key]
        if len(variants) == 1:
            series.append(Series(name, variants[key], key, own))
            continue
        terms = [term(setting, own[setting]) for setting in differences(own, traits.values())]
        note = ", ".join([f"variant {key} of {experiment}", *terms])
        series.append(Series(name, variants[key], key, own, labels[key], note))
    return series


def _main_variant(variants: dict[str, list[Record]], wanted: Mapping[str, str]) -> str | None:
    """Results outlive changes to the code: without runs of the current version, the latest stand."""

    def rank(key: str) -> tuple[bool, str]:
        records = variants[key]
        return all(getattr(records[0], name) == wanted[name] for name in wanted), max(run.finished for run in records)

    fitting = [
        key
        for key, (first, *_) in variants.items()
        if wanted.get("setting", first.setting) in (first.setting, first.given_setting)
    ]
    return max(fitting, key=rank, default=None)


def main_rounds(record: Facts) -> int:
    return sum(point.phase == "main" for point in record.curve)


def image_size(record: Facts) -> int:
    """Return the side of the images. A backbone that reads only cached features has them from 224 px."""
    return record.settings.image_size or 224


def describe_setting(record: Facts) -> str:
    settings = record.settings
    split, clients, optimizer = settings.split, settings.clients, settings.optimizer
    local = counted(settings.local_steps, "step") if settings.local_steps else counted(settings.local_epochs, "epoch")
    has_steps, share = any(point.steps is not None for point in record.curve), round(100 * split.validation)
    network = settings.options.get("ensemble", {})
    phrases = {
        settings.backbone: True,
        f"{image_size(record)} px": True,
        f"its network at {network.get('size')} px": bool(network),
        # The default's weight differs in each fold, and stands among its decisions.
        f"with a weight of {network.get('share')}": bool(network) and not record.choice,
        f"{counted(main_rounds(record), 'round')} of {local}, batch {settings.batch_size}": has_steps,
        f"{optimizer.name} at {optimizer.lr:g}": has_steps,
        "frozen BatchNorm": has_steps and settings.freeze_batch_norm,
        "closed form": not has_steps,
        "sources pooled": clients.pooled,
        "each source alone": clients.alone,
        f"{clients.per_domain} clients a domain": clients.per_domain > 1,
        f"client mixing {clients.mixing:g}": clients.mixing != 0,
        f"client label skew {clients.label_skew or 0:g}": clients.label_skew is not None,
        f"client share {clients.share:g}": clients.share != 1,
        "published split" if split.kind == "published" else f"{100 - share}/{share} split": True,
        "whole held-out domain" if split.score == "whole" else "test part of the held-out domain": True,
        f"selected by {settings.select_by}": settings.select_by != "accuracy",
    }
    return ", ".join(phrase for phrase, applies in phrases.items() if applies)
