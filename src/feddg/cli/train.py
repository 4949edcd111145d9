"""The commands that train."""

import os
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from feddg.cli.options import (
    Assignments,
    Data,
    DeviceName,
    DomainColumn,
    GroupColumn,
    GroupPattern,
    LabelColumn,
    PathColumn,
    Positive,
    Prevalence,
    Sensitivity,
    Skip,
    Specificity,
    SubgroupColumns,
    named_columns,
)

if TYPE_CHECKING:
    from feddg.records.record import Record


def run(
    data: Data,
    out: Annotated[Path, Option(help="The folder for results, the report and the models.")],
    experiment: Annotated[
        list[str] | None,
        Option(help="A name from params.yaml, or NAME+METHOD. Repeatable. Else the sources shape an ensemble."),
    ] = None,
    held_out: Annotated[list[str] | None, Option(help="Leave out only this domain. Repeatable.")] = None,
    assignments: Assignments = None,
    seed: Annotated[list[int] | None, Option(help="The seed of a run, 0 by default. Repeatable.")] = None,
    final: Annotated[
        bool | None,
        Option("--final/--no-final", help="Also train a model on all domains. It is on without --held-out."),
    ] = None,
    name: Annotated[str | None, Option(help="A name for this variant in the tables.")] = None,
    params: Annotated[Path | None, Option(help="A params.yaml in place of the built-in one.")] = None,
    budget: Annotated[
        float | None,
        Option(
            help="Minutes of two cores for the default model. By default 20 for each 1,500 images, "
            "and 100 times that with a GPU."
        ),
    ] = None,
    controls: Annotated[
        bool | None,
        Option(
            "--controls/--no-controls",
            help="Also train each site alone and the sources pooled, and estimate the gain of `adapt`. "
            "It is on without --held-out, and for a model in closed form.",
        ),
    ] = None,
    images: Annotated[bool, Option("--images/--no-images", help="Show some held-out images in review.html.")] = True,
    positive: Positive = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    prevalence: Prevalence = None,
    subgroup_columns: SubgroupColumns = None,
    path_column: PathColumn = None,
    domain_column: DomainColumn = None,
    label_column: LabelColumn = None,
    group_column: GroupColumn = None,
    group_pattern: GroupPattern = None,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Estimate accuracy at an unseen site by leaving each domain out, then train a model on all of them."""
    from feddg.settings.params import parse_assignments

    settings = parse_assignments(assignments or [])
    from feddg.records.record import Record
    from feddg.study.run import run as run_experiment

    final = not held_out if final is None else final
    records = run_experiment(
        data,
        out,
        experiment=experiment,
        settings=settings,
        held_out=held_out or (),
        seeds=seed or (0,),
        final=final,
        name=name,
        params=params,
        skip_unreadable=skip_unreadable,
        columns=named_columns(path_column, domain_column, label_column, group_column, group_pattern, subgroup_columns),
        positive=positive,
        sensitivity=sensitivity,
        specificity=specificity,
        prevalence=prevalence,
        budget=budget,
        controls=controls,
        images=images,
    )
    print_summary([Record.model_validate(record) for record in records], out)
    typer.echo(f"\nReport: {out / 'index.html'}")
    if (out / "review.html").exists():
        typer.echo(f"The worst errors, with their images, for you alone: {out / 'review.html'}")
    if (models := out / ("model" if final else "models")).exists():
        typer.echo(f"Model: {models}")


def grid(
    profile: Annotated[str | None, Option(help="The profile, in place of the one that params.yaml names.")] = None,
    experiment: Annotated[list[str] | None, Option(help="Run only this experiment or pattern. Repeatable.")] = None,
    dataset: Annotated[list[str] | None, Option(help="Run only this data set. Repeatable.")] = None,
    held_out: Annotated[list[str] | None, Option(help="Leave out only this domain. Repeatable.")] = None,
    seed: Annotated[list[int] | None, Option(help="Run only this seed. Repeatable.")] = None,
    workers: Annotated[
        int | None, Option(min=1, help="The number of local processes. By default FEDDG_WORKERS, or as many as fit.")
    ] = None,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address. By default FEDDG_SCHEDULER.")] = None,
    slurm: Annotated[int | None, Option(min=1, help="Submit this many SLURM jobs, each a Dask worker.")] = None,
    sbatch: Annotated[str, Option(help="With --slurm: flags for sbatch, as in --sbatch='--gpus=1 --time=1-0'.")] = "",
    host: Annotated[str | None, Option(help="With --slurm: this machine's address for the nodes.")] = None,
    minutes: Annotated[
        float | None, Option(min=0.01, help="Fill only the cells that have no record, and stop within this time.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what is done and left, and estimate the time.")] = False,
    device: DeviceName = None,
) -> None:
    """In a checkout, do a profile's runs on several workers, the most important first, and add them to its tables."""
    from feddg.compute.slurm import slurm_workers
    from feddg.compute.workers import open_workers
    from feddg.core.files import work_directory
    from feddg.errors import FedDGError
    from feddg.reporting.report import update_profile
    from feddg.settings.params import read_params
    from feddg.study.forecast import describe_progress
    from feddg.study.grid import open_grid, runs_on_cards
    from feddg.study.plan import report_plan

    sys.path.append(str(Path("plugins").resolve()))
    only = {"experiments": experiment, "datasets": dataset, "held_out": held_out, "seeds": seed}
    params = read_params(Path("params.yaml")).sliced(profile, **only)
    work = work_directory()
    if (workers or scheduler) if slurm else (sbatch or host):
        raise FedDGError("--sbatch and --host go with --slurm, and --slurm with neither --workers nor --scheduler")
    try:
        flags = shlex.split(sbatch)
    except ValueError as error:
        raise FedDGError(f"cannot read --sbatch: {error}") from error
    if not (workers or slurm or scheduler or os.environ.get("FEDDG_WORKERS") or os.environ.get("FEDDG_SCHEDULER")):
        workers = runs_on_cards()
    with open_workers(1 if slurm else workers, scheduler) as pool, open_grid(params, work) as runs:
        if dry_run or slurm:
            typer.echo("\n".join(describe_progress(runs.jobs(), work, pool, slurm)))
        if dry_run:
            return
        folder, done = Path("reports", params.profile), []
        try:
            with slurm_workers(slurm, flags, work, host) if slurm else nullcontext(pool) as chosen:
                done = runs.fill(chosen, folder / "records", minutes)
        finally:
            lines = update_profile(folder, report_plan(params), done)
    typer.echo(
        "\n".join(
            [*lines, f"{len(done)} runs are in {folder / 'records'}, and their tables in {folder / 'tables.md'}."]
        )
    )


def print_summary(records: "list[Record]", out: Path) -> None:
    """Print each new experiment's answer, and then one table with the folder's earlier runs on the same data."""
    from feddg.core.text import wrapped
    from feddg.records.series import group_records
    from feddg.records.store import read_records
    from feddg.reporting.formats import plain_text
    from feddg.reporting.papers.published import published_tables
    from feddg.reporting.papers.rows import beside_published
    from feddg.reporting.tables import summary_tables
    from feddg.reporting.words.answer import answer

    for experiment in dict.fromkeys(record.experiment for record in records):
        for paragraph in answer([record for record in records if record.experiment == experiment], notes=False):
            typer.echo(wrapped(paragraph) + "\n")
    current = {record.experiment: {record.dataset: {"setting": record.setting}} for record in records}
    beside = [record for record in read_records(out / "records") if record.data == records[0].data]
    typer.echo("\n\n".join(map(plain_text, summary_tables(group_records(beside, current)))))
    for line in beside_published(published_tables(), group_records(records, {})):
        typer.echo(line)


def search(
    data: Data,
    out: Annotated[Path, Option(help="The folder for records, tables and figures.")],
    experiment: Annotated[list[str], Option(help="A name from params.yaml, or NAME+METHOD. Repeatable.")],
    trials: Annotated[int, Option(min=1, help="The number of trials for each experiment and held-out domain.")] = 20,
    sampler: Annotated[
        Literal["random", "optuna"], Option(help="What proposes the values. optuna needs the extra `search`.")
    ] = "random",
    select: Annotated[
        Literal["validation", "leave-out"], Option(help="Score a trial on source validation, or on left-out sources.")
    ] = "validation",
    ranges: Annotated[
        list[str] | None,
        Option(
            "--range",
            help="Where to search a setting, beside the methods' own ranges: "
            "'key=[a, b]' or 'key={low: a, high: b, log: true}'. Repeatable.",
        ),
    ] = None,
    assignments: Assignments = None,
    seed: Annotated[
        list[int] | None, Option(help="The seed of a run, 0 by default. The first one tunes. Repeatable.")
    ] = None,
    held_out: Annotated[list[str] | None, Option(help="Leave out only this domain. Repeatable.")] = None,
    params: Annotated[Path | None, Option(help="A params.yaml in place of the built-in one.")] = None,
    workers: Annotated[
        int | None, Option(min=1, help="The number of local processes. By default FEDDG_WORKERS, or as many as fit.")
    ] = None,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address. By default FEDDG_SCHEDULER.")] = None,
    path_column: PathColumn = None,
    domain_column: DomainColumn = None,
    label_column: LabelColumn = None,
    group_column: GroupColumn = None,
    group_pattern: GroupPattern = None,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Tune each experiment with the same budget on the source sites, train it for each seed, and compare them."""
    from feddg.compute.workers import open_workers
    from feddg.settings.params import parse_assignments, read_params
    from feddg.study.run import search as run_search
    from feddg.study.space import parse_ranges

    settings, wanted = parse_assignments(assignments or []), parse_ranges(parse_assignments(ranges or []))
    with open_workers(workers, scheduler) as pool:
        records = run_search(
            data,
            out,
            read_params(params),
            experiment,
            pool,
            trials=trials,
            sampler=sampler,
            leave_out=select == "leave-out",
            seeds=seed or [0],
            settings=settings,
            ranges=wanted,
            held_out=held_out or (),
            columns=named_columns(path_column, domain_column, label_column, group_column, group_pattern),
            skip_unreadable=skip_unreadable,
        )
    _show(records, out)


def tables(out: Annotated[Path, Argument(help="An output folder, or any with records in records/.")]) -> None:
    """Render the tables, figures and report again, with the records that were copied in and with OUT/tables.yaml."""
    from feddg.study.output import render_again

    _show(render_again(out), out)


def _show(records: "list[Record]", out: Path) -> None:
    from feddg.records.series import group_records
    from feddg.reporting.comparison import study_tables
    from feddg.reporting.formats import plain_text
    from feddg.reporting.tables import summary_tables

    series = group_records(records, {})
    typer.echo("\n\n".join(map(plain_text, study_tables(series) or summary_tables(series))))
    typer.echo(f"\nReport: {out / 'index.html'}\nLaTeX: {out / 'all-tables.tex'}")


COMMANDS = (run, grid, search, tables)
