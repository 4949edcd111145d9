"""The commands that compare experiments."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from feddg.cli.columns import DomainColumn, GroupColumn, GroupPattern, LabelColumn, PathColumn, named_columns
from feddg.cli.common import Assignments, Data, DeviceName, Skip


def search(
    data: Data,
    out: Annotated[Path, Option(help="The folder for records, tables and figures.")],
    experiment: Annotated[list[str], Option(help="A name from params.yaml, or NAME+METHOD. Repeatable.")],
    trials: Annotated[int, Option(min=1, help="For each experiment and held-out domain.")] = 20,
    sampler: Annotated[Literal["random", "optuna"], Option(help="What proposes the values.")] = "random",
    select: Annotated[
        Literal["validation", "leave-out"], Option(help="Score a trial on source validation, or on left-out sources.")
    ] = "validation",
    ranges: Annotated[
        list[str] | None,
        Option(
            "--range", help="key=[a, b], or 'key={low: a, high: b, log: true}', beside the methods' own. Repeatable."
        ),
    ] = None,
    assignments: Assignments = None,
    seed: Annotated[list[int] | None, Option(help="The first tunes, and all are reported. 0 by default.")] = None,
    held_out: Annotated[list[str] | None, Option(help="Leave out only this domain. Repeatable.")] = None,
    params: Annotated[Path | None, Option(help="A params.yaml in place of the built-in one.")] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Local processes; FEDDG_WORKERS, or one per GPU or core.")
    ] = None,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address; FEDDG_SCHEDULER.")] = None,
    path_column: PathColumn = None,
    domain_column: DomainColumn = None,
    label_column: LabelColumn = None,
    group_column: GroupColumn = None,
    group_pattern: GroupPattern = None,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Tune each experiment with the same budget on the source sites, train it for each seed, and compare them."""
    from feddg.params import parse_assignments, read_params
    from feddg.pipeline.search import Budget
    from feddg.pipeline.search import search as run_search
    from feddg.pipeline.space import parse_ranges
    from feddg.pipeline.workers import open_workers

    settings, wanted = parse_assignments(assignments or []), parse_ranges(parse_assignments(ranges or []))
    with open_workers(workers, scheduler) as pool:
        records = run_search(
            data,
            out,
            read_params(params),
            experiment,
            Budget(trials, sampler, select == "leave-out", seed or [0]),
            pool,
            settings=settings,
            ranges=wanted,
            held_out=held_out or (),
            columns=named_columns(path_column, domain_column, label_column, group_column, group_pattern),
            skip_unreadable=skip_unreadable,
        )
    _show(records, out)


def tables(out: Annotated[Path, Argument(help="An output folder, or any with records in records/.")]) -> None:
    """Render the tables, figures and report again, with the records that were copied in and with OUT/tables.yaml."""
    from feddg.pipeline.publish import render_again

    _show(render_again(out), out)


def _show(records: list[dict[str, Any]], out: Path) -> None:
    from feddg.reporting.comparison import study_tables
    from feddg.reporting.formats import plain_text
    from feddg.reporting.series import group_records
    from feddg.reporting.tables import summary_tables

    series = group_records(records, {})
    typer.echo("\n\n".join(map(plain_text, study_tables(series) or summary_tables(series))))
    typer.echo(f"\nReport: {out / 'index.html'}\nLaTeX: {out / 'all-tables.tex'}")


COMMANDS = (search, tables)
