"""The report: one HTML page that needs no other file."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from feddg.evaluation.estimates import site_runs
from feddg.evaluation.records import Record, record_name
from feddg.reporting import plots
from feddg.reporting.answer import answer
from feddg.reporting.controls import with_controls_from
from feddg.reporting.errors import mistakes
from feddg.reporting.findings import RULE, Findings
from feddg.reporting.panels import Table
from feddg.reporting.series import Series, has_one_class
from feddg.reporting.study_plots import Chart

# A run's figure by kind (`gradcam`, `islands`, `errors`) or its `predictions`, if there is one that may be shown.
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
    title: str,
    tables: Sequence[Table],
    series: Sequence[Series],
    find_figure: FindFigure,
    models_of: str = "",
    findings: Findings | None = None,
    found: Mapping[str, Table] | None = None,
    charts: Sequence[Chart] = (),
) -> str:
    """`models_of` is the experiment whose models lie beside the page. It opens with `findings` and their tables."""
    datasets = {each.dataset: [other for other in series if other.dataset == each.dataset] for each in series}
    measured = [table for table in tables if any(panel.measured for panel in table.panels)]
    runs = [own[0] for own in site_runs(findings.records).values()] if findings else []
    errors = {
        run["held_out"]: mistakes(run, find_figure(run, "errors"), find_figure(run, "predictions")) for run in runs
    }
    return _template().render(
        title=title,
        findings=findings,
        found=found or {},
        charts=charts,
        errors={site: own for site, own in errors.items() if own},
        answer=answer,
        rule=RULE,
        findings_of=lambda each: Findings(each, with_controls_from(each, datasets[each.dataset])),
        traffic={name: chart for name, own in datasets.items() if (chart := plots.accuracy_against_bytes(own))},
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
        has_one_class=has_one_class,
        as_json=lambda value: json.dumps(value, ensure_ascii=False),
    )


@cache
def _template() -> Template:
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("page.html")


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
