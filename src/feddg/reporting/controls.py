"""A record's controls: the sources' commonest class, each source site alone, and the sources pooled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feddg.evaluation.records import Record
from feddg.reporting import comparable
from feddg.reporting.series import Series
from feddg.scores import Summary


def alone_by_site(record: Record) -> dict[str, Any]:
    return (record.get("controls") or {}).get("alone", {})


def alone(record: Record, site: str | None = None) -> list[Mapping[str, Any]]:
    """The models of all its source sites, or of this one."""
    return [scores for name, scores in alone_by_site(record).items() if site in (None, name)]


def pooled(record: Record) -> list[Mapping[str, Any]]:
    return [scores] if (scores := (record.get("controls") or {}).get("pooled")) else []


def majority_class(record: Record, records: Sequence[Record]) -> int:
    """A record without its sources' counts has them from the other folds, or else from its own images."""
    if counts := record.get("source_classes"):
        return int(np.argmax(counts))
    sites = {each["held_out"]: each for each in records if each["held_out"] in record["sources"]}.values()
    return int(sum(np.sum(each["selected"]["confusion"], axis=1) for each in sites or [record]).argmax())


def always_majority(records: Sequence[Record]) -> list[Record]:
    """A record for each site, of a model that always names the sources' commonest class."""
    made = {}
    for record in records:
        totals = np.sum(record["selected"]["confusion"], axis=1) // record.get("models", 1)
        labels = np.repeat(np.arange(len(totals)), totals)
        said = np.eye(len(totals))[np.full(len(labels), majority_class(record, records))]
        made[record["held_out"]] = {
            "held_out": record["held_out"],
            "seed": 0,
            "selected": Summary.of(said, labels).describe(),
        }
    return list(made.values())


def with_controls_from(series: Series, others: Sequence[Series]) -> list[Record]:
    """Its records. In the pipeline the controls are experiments of their own, under the same protocol."""
    found: dict[tuple[str, int], dict[str, Any]] = {}
    for other in others:
        settings = comparable.flat_settings(other.first)
        is_control = other.is_plain_fedavg and (settings["clients.alone"] or settings["clients.pooled"])
        if is_control and other is not series and _protocol(other) == _protocol(series):
            for run in other.records:
                own = {"alone": alone_by_site(run)} if settings["clients.alone"] else {"pooled": run}
                found.setdefault((run["held_out"], run["seed"]), {"without": series.methods}).update(own)
    return [{"controls": found.get((run["held_out"], run["seed"]))} | run for run in series.records]


def _protocol(series: Series) -> dict[str, Any]:
    return comparable.protocol(series.first) | {"clients.alone": None, "clients.pooled": None}
