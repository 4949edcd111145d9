"""Groups records into series: the runs that one row of a table may average."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feddg.evaluation.records import Record, file_safe, variant
from feddg.files import digest

# experiment -> data set -> what its records should now have: `setting`, `method_version` and maybe `data`
Current = Mapping[str, Mapping[str, Mapping[str, str]]]

Measure = Callable[[Record], float | None]

_COMPOSITION = ("aggregator", "components", "options", "oracle")


def accuracy(record: Record) -> float:
    return record["selected"]["accuracy"]


@dataclass(frozen=True)
class Series:
    """One experiment on one data set, at one setting and one version of the method."""

    # The experiment's name, or `experiment@hash` for an earlier setting or version.
    name: str
    records: list[Record]

    @property
    def first(self) -> Record:
        return self.records[0]

    @property
    def dataset(self) -> str:
        return self.first["dataset"]

    @property
    def domains(self) -> list[str]:
        return sorted([*self.first["sources"], self.first["held_out"]])

    @property
    def anchor(self) -> str:
        return f"{file_safe(self.name)}-{file_safe(self.dataset)}"

    @cached_property
    def protocol(self) -> str:
        """Equal for series that differ in nothing but the method, and so may be compared."""
        settings = {key: value for key, value in self.first["settings"].items() if key not in _COMPOSITION}
        return digest(settings, self.first["data"])

    @property
    def is_plain_fedavg(self) -> bool:
        return self.first["settings"]["aggregator"] == "fedavg" and not self.first["settings"]["components"]

    def by_seed(self, domain: str | None, measure: Measure = accuracy) -> dict[int, float]:
        """Without a domain, the mean over all domains, for the seeds that have them all."""
        if domain is not None:
            values = {record["seed"]: measure(record) for record in self.records if record["held_out"] == domain}
            return {seed: value for seed, value in values.items() if value is not None}
        columns = [self.by_seed(each, measure) for each in self.domains]
        whole = [seed for seed in columns[0] if all(seed in column for column in columns)]
        return {seed: sum(column[seed] for column in columns) / len(columns) for seed in whole}

    def mean(self, measure: Callable[[Record], float]) -> float:
        """Over all its runs."""
        return sum(map(measure, self.records)) / len(self.records)

    def notes(self) -> list[str]:
        """The setting and the selection rule, then all that departs from a paper."""
        skipped = [f"{len(self.first['skipped'])} unreadable images were skipped"] if self.first["skipped"] else []
        notes = [describe_setting(self.first), self.first["caveat"], *self.first["notes"], *skipped]
        return [note for note in notes if note]


def group_records(records: Iterable[Record], current: Current) -> list[Series]:
    """In the order of `current`. The series at an experiment's current setting gets its plain name."""
    groups: dict[tuple[str, str], dict[str, dict[tuple[str, int], Record]]] = defaultdict(lambda: defaultdict(dict))
    for record in records:
        groups[record["experiment"], record["dataset"]][variant(record)][record["held_out"], record["seed"]] = record
    order = {experiment: place for place, experiment in enumerate(current)}
    series = []
    for (experiment, dataset), found in sorted(
        groups.items(), key=lambda item: (order.get(item[0][0], len(order)), item[0])
    ):
        variants = {key: [runs[run] for run in sorted(runs)] for key, runs in found.items()}
        main = _main_variant(variants, current.get(experiment, {}).get(dataset, {}))
        for key in sorted(variants, key=lambda key: (key != main, key)):
            series.append(Series(experiment if key == main else f"{experiment}@{key}", variants[key]))
    return series


def _main_variant(variants: dict[str, list[Record]], wanted: Mapping[str, str]) -> str | None:
    """Results outlive changes to the code: without runs of the current version, the latest stand."""

    def rank(key: str) -> tuple[bool, str]:
        records = variants[key]
        return all(records[0][field] == value for field, value in wanted.items()), max(r["finished"] for r in records)

    fitting = [
        key
        for key, records in variants.items()
        if records[0]["setting"] == wanted.get("setting", records[0]["setting"])
    ]
    return max(fitting, key=rank, default=None)


def main_rounds(record: Record) -> int:
    return sum(point["phase"] == "main" for point in record["curve"])


def image_size(record: Record) -> int:
    """A backbone that reads only cached features has them from 224 px images."""
    return record["settings"]["image_size"] or 224


def describe_setting(record: Record) -> str:
    settings: dict[str, Any] = record["settings"]
    split, clients, optimizer = settings["split"], settings["clients"], settings["optimizer"]
    words = [settings["backbone"], f"{image_size(record)} px"]
    if any("steps" in point for point in record["curve"]):
        local = (
            _counted(settings["local_steps"], "step")
            if settings["local_steps"]
            else _counted(settings["local_epochs"], "epoch")
        )
        words += [f"{_counted(main_rounds(record), 'round')} of {local}", f"batch {settings['batch_size']}"]
        words += [f"{optimizer['name']} at {optimizer['lr']:g}"] + ["frozen BatchNorm"] * settings["freeze_batch_norm"]
    else:
        words.append("closed form")
    words += ["sources pooled"] * clients["pooled"]
    words += [f"{clients['per_domain']} clients a domain"] * (clients["per_domain"] > 1)
    usual = {"mixing": 0, "label_skew": None, "share": 1}
    words += [f"client {key.replace('_', ' ')} {clients[key]:g}" for key in usual if clients[key] != usual[key]]
    share = round(100 * split["validation"])
    words.append("published split" if split["kind"] == "published" else f"{100 - share}/{share} split")
    words.append("whole held-out domain" if split["score"] == "whole" else "test part of the held-out domain")
    return ", ".join(words)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
