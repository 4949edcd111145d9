"""The default on six real shifts, beside two plain baselines on the pooled sources: `make bench BENCH=suite`.

FEDDG_DATA holds the sets. Each run's records go to reports/suite as it ends, and a stopped suite resumes.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

import feddg
from benchmarks.data import GROUP_COLUMNS, SOURCES, pacs_slice
from benchmarks.skewed import keep_skewed
from feddg.core.files import building, work_directory, write_file
from feddg.core.progress import say
from feddg.records.record import Record
from feddg.records.store import read_records, write_record
from feddg.settings.params import AUTO, lookup
from stages.common import REPORTS, start

FOLDER = REPORTS / "suite"
_PACS = "pacs"
_POOLED = {"clients.pooled": True, "select_by": "balanced_accuracy", "keep_models": "none"}
_LOGISTIC = {
    "aggregator": "fedavg",
    "options.probe.names": False,
    "rounds": 20,
    "batch_size": 32,
    "optimizer": {"name": "adam", "lr": 0.1, "schedule": "cosine", "weight_decay": 0},
}
_RESNET = {"image_size": 64, "rounds": 5, "optimizer": {"name": "adamw", "lr": 0.0003, "final_lr": 0.00001}}
# By their names in the records: the experiment, and its changes.
_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    AUTO: (AUTO, {}),
    "frozen_depths": ("frozen_depths", {"keep_models": "none"}),
    "logistic_pooled": ("frozen_siglip2", _POOLED | _LOGISTIC),
    "resnet18_pooled": ("fedavg", _POOLED | _RESNET),
}


def _adapted(way: str) -> Callable[[Record], float | None]:
    return lambda run: getattr(run.adapted, way).balanced_accuracy if run.adapted else None


def _unseen(run: Record) -> float | None:
    return run.selected.balanced_accuracy


_ROWS: dict[str, tuple[str, Callable[[Record], float | None]]] = {
    "**The default**": (AUTO, _unseen),
    "Its frozen member alone, without views": ("frozen_depths", _unseen),
    "A logistic head on the same encoder, pooled": ("logistic_pooled", _unseen),
    "ResNet-18, pooled, **reduced** to 64 px and 5 epochs": ("resnet18_pooled", _unseen),
    "The default, on the images that score `adapt`": (AUTO, _adapted("before")),
    "After `adapt` with unlabelled images": (AUTO, _adapted("unlabelled")),
    "After `adapt` with five labels a class": (AUTO, _adapted("labelled")),
}


def suite(
    sets: Annotated[list[str] | None, typer.Argument(help="By default all six.")] = None,
    pacs_per_class: Annotated[int, typer.Option(min=0, help="Sample so many of each class and domain.")] = 0,
    only: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(_RUNS)}. By default all.")] = None,
) -> None:
    """Run what is not yet done, and write the table."""
    known, work = GROUP_COLUMNS | {_PACS: ""}, work_directory() / "suite"
    for name, groups in {name: lookup(known, name, "data set") for name in sets or known}.items():
        data = _pacs(pacs_per_class, work) if name == _PACS else Path(os.environ.get("FEDDG_DATA", "."), name)
        if name != _PACS and not (data / "labels.csv").is_file():
            say(f"Not run: {name}, since FEDDG_DATA has no {name}/labels.csv.")
            continue
        for label, (experiment, settings) in {label: lookup(_RUNS, label, "run") for label in only or _RUNS}.items():
            records = feddg.run(
                data,
                work / data.name / label,
                experiment=experiment,
                settings=settings,
                name=label,
                columns={"group_column": groups} if groups else None,
                final=False,
                controls=False,
                images=False,
            )
            _keep(typed := list(map(Record.model_validate, records)))
            if label == AUTO:
                keep_skewed(work / data.name / label, typed)
    write_file(FOLDER / "table.md", text := table(read_records(FOLDER)))
    typer.echo(text)


def _pacs(per_class: int, work: Path) -> Path:
    if not per_class:
        return Path(_PACS)
    if not (folder := work / "data" / f"{_PACS}-{per_class}-a-class").exists():
        with building(folder) as fresh:
            pacs_slice(fresh, per_class, (*SOURCES, "sketch"))
    return folder


def _keep(records: Sequence[Record]) -> None:
    """Put the records in the place of any earlier ones of that run."""
    for record in records:
        write_record(FOLDER, record)
    run, names = (records[0].experiment, records[0].dataset), {record.name for record in records}
    for old in read_records(FOLDER):
        if (old.experiment, old.dataset) == run and old.name not in names:
            (FOLDER / f"{old.name}.json").unlink()


def table(records: Sequence[Record]) -> str:
    """Return each row's balanced accuracy on each set as Markdown. The mean leaves out PACS, which is near 100."""
    runs = defaultdict(list)
    for record in records:
        runs[record.experiment, record.dataset].append(record)
    sets = [*GROUP_COLUMNS, *sorted({record.dataset for record in records} - GROUP_COLUMNS.keys())]
    lines = [["Balanced accuracy", *GROUP_COLUMNS, "Mean of these", *sets[len(GROUP_COLUMNS) :]]]
    lines.append(["---"] * len(lines[0]))
    for title, (label, measure) in _ROWS.items():
        means = [_mean(list(map(measure, runs[label, name]))) for name in sets]
        means.insert(len(GROUP_COLUMNS), _mean(means[: len(GROUP_COLUMNS)]))
        lines.append([title, *("not run" if mean is None else f"{mean:.1f}" for mean in means)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _mean(scores: Sequence[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known and len(known) == len(scores) else None


if __name__ == "__main__":
    start(suite)
