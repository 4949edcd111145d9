"""The report: one HTML page that needs no other file."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from feddg.evaluation.records import Record, record_name
from feddg.reporting import plots
from feddg.reporting.panels import Table
from feddg.reporting.series import Series

# A run's figure by kind, `gradcam` or `islands`, if there is one that may be shown.
FindFigure = Callable[[Record, str], Path | None]

# MCSAD's Fig. 3: the baseline, then each component added.
_GRADCAM_ROWS = ("fedavg", "csa", "csa_supcon", "csa_cdrm", "mcsad")
_MOST_FIGURES = {"gradcam": 6, "islands": 1}
_MOST_PRINTED_CLASSES = 12


@dataclass(frozen=True)
class Confusion:
    domain: str
    counts: np.ndarray
    shares: np.ndarray

    @property
    def image(self) -> str | None:
        return plots.heat_map(self.shares) if len(self.counts) > _MOST_PRINTED_CLASSES else None


def render_page(
    title: str, tables: Sequence[Table], series: Sequence[Series], find_figure: FindFigure, models_of: str = ""
) -> str:
    """`models_of` is the experiment whose models lie beside the page."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    datasets = {each.dataset: [other for other in series if other.dataset == each.dataset] for each in series}
    measured = [table for table in tables if any(panel.measured for panel in table.panels)]
    return environment.get_template("page.html").render(
        title=title,
        caveats=list(dict.fromkeys(filter(None, (each.first["caveat"] for each in series)))),
        warnings=list(
            dict.fromkeys(text for each in series for run in each.records for text in run.get("warnings", ()))
        ),
        models_of=models_of,
        measured_tables=measured,
        other_tables=[table for table in tables if table not in measured],
        datasets=datasets,
        figures={kind: _figures(kind, datasets, find_figure) for kind in _MOST_FIGURES},
        series=series,
        plots=plots,
        confusions=_confusions,
        record_name=record_name,
        as_json=lambda value: json.dumps(value, ensure_ascii=False),
    )


def _figures(kind: str, datasets: dict[str, list[Series]], find_figure: FindFigure) -> list[dict[str, Any]]:
    """For each data set, the held-out domain that the most series have a figure of."""
    groups = []
    for dataset, series in datasets.items():
        by_domain: dict[str, dict[str, Path]] = {}
        for each in series:
            for record in each.records:
                if path := find_figure(record, kind):
                    by_domain.setdefault(record["held_out"], {}).setdefault(each.name, path)
        if by_domain:
            domain, paths = max(by_domain.items(), key=lambda item: len(item[1]))
            ablation = [name for name in _GRADCAM_ROWS if name in paths]
            names = ablation if len(ablation) == len(_GRADCAM_ROWS) else list(paths)[: _MOST_FIGURES[kind]]
            images = {name: plots.data_uri(paths[name].read_bytes(), "webp") for name in names}
            groups.append({"dataset": dataset, "domain": domain, "images": images})
    return groups


def _confusions(series: Series) -> list[Confusion]:
    matrices = []
    for domain, records in groupby(series.records, key=lambda record: record["held_out"]):
        counts = np.sum([record["selected"]["confusion"] for record in records], axis=0)
        matrices.append(Confusion(domain, counts, counts / counts.sum(axis=1, keepdims=True).clip(1)))
    return matrices
