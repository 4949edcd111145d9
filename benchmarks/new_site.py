"""Checks the range for a new site: `python -m benchmarks.new_site FOLDER`.

Each site's score is set against the range that the other sites' scores give. FOLDER holds the data sets below.
"""

from pathlib import Path
from statistics import median

import typer

import feddg
from benchmarks.data import GROUP_COLUMNS
from feddg.core.files import scratch_folder, write_json
from feddg.records.estimates import by_site, range_for_another
from feddg.records.record import Record
from feddg.records.store import read_records
from stages.common import REPORTS, start

_EXPERIMENT, _METRIC = "frozen_dinov2", "balanced_accuracy"


def new_site(folder: Path) -> None:
    """Write each site's score and range, their coverage and their median width to reports/new_site.json."""
    runs = {"pacs": [run for run in read_records(REPORTS / "cpu/records") if run.experiment == _EXPERIMENT]}
    for name, groups in GROUP_COLUMNS.items():
        with scratch_folder() as out:
            records = feddg.run(
                folder / name / "labels.csv",
                out,
                experiment=_EXPERIMENT,
                settings={"select_by": _METRIC, "keep_models": "none"},
                columns={"group_column": groups},
                final=False,
                controls=False,
                images=False,
            )
        runs[name] = list(map(Record.model_validate, records))
    sites = {}
    for name, own in runs.items():
        scores = {site: each.value for site, each in by_site(own, _METRIC).items()}
        for site, score in scores.items():
            expected = range_for_another([value for other, value in scores.items() if other != site])
            assert expected is not None
            sites[f"{name}/{site}"] = [round(value, 1) for value in (score, expected.low, expected.high)]
    figures = {
        "experiment": _EXPERIMENT,
        "metric": _METRIC,
        "sites": len(sites),
        "covered": sum(low <= score <= high for score, low, high in sites.values()),
        "median_width": round(median(high - low for _, low, high in sites.values()), 1),
    }
    write_json(REPORTS / "new_site.json", figures | {"score_low_high": sites})
    typer.echo(figures)


if __name__ == "__main__":
    start(new_site)
