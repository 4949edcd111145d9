"""Renders the committed reports again from their records."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from feddg.errors import FedDGError
from feddg.files import write_json
from feddg.params import Filters, merged, read_params
from feddg.pipeline.plan import plan_tasks, report_plan
from feddg.pipeline.report import profile_series, write_profile_report
from feddg.reporting.published import PAPER_SETTINGS
from feddg.reporting.write import write_metrics
from stages.common import REPORTS, start

# The page's charts differ from one version of matplotlib to the next.
_COMPARED = ("results.csv", "metrics.json", "tables.*", "tex/*", "curves/*")


def reports(update: Annotated[bool, typer.Option("--update", help="Rewrite them.")] = False) -> None:
    """Fail if a report other than the demo's is not what its records give."""
    params = read_params(Path("params.yaml")).model_copy(update={"only": Filters()})
    if update:
        tasks = plan_tasks(params.sliced("paper"))
        write_json(PAPER_SETTINGS, merged([{task.experiment: {task.dataset: task.settings.hash()}} for task in tasks]))
    for folder in [records.parent for records in sorted(REPORTS.glob("*/records")) if records.parent.name != "demo"]:
        plan = report_plan(params.sliced(folder.name))
        with TemporaryDirectory() as scratch:
            fresh = folder if update else Path(scratch)
            series = profile_series(folder, plan, Path(scratch))
            write_metrics(fresh, series)
            write_profile_report(fresh, plan, series, Path(scratch))
            for file in (file.relative_to(fresh) for pattern in _COMPARED for file in fresh.glob(pattern)):
                if not (folder / file).is_file() or (folder / file).read_bytes() != (fresh / file).read_bytes():
                    raise FedDGError(f"{folder / file} is not what the records give: run `make reports`")
        typer.echo(f"{folder} matches its records.")


if __name__ == "__main__":
    start(reports)
