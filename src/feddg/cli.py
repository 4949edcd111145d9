"""`feddg`, for use without DVC. Each command imports what it needs, so that `--help` is quick."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from feddg.errors import FedDGError, exit_on_error
from feddg.flower.commands import app as flower_app

app = typer.Typer(
    help="Train one image classifier across several sites, and learn how it does at a site that it has never seen.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(flower_app, name="flower")

Data = Annotated[
    Path, Argument(help="Folders of <domain>/<class>/<image>, an archive of them, or a CSV of path, domain and label.")
]
Model = Annotated[Path, Argument(help="A model's folder, or the output folder of `feddg run`.")]
Images = Annotated[list[Path], Argument(help="Image files, or folders of them.")]
AsJson = Annotated[bool, Option("--json", help="Write JSON.")]
Skip = Annotated[bool, Option("--skip-unreadable", help="Leave out images that cannot be read, and list them.")]


def _use_device(name: str | None) -> None:
    if name:
        os.environ["FEDDG_DEVICE"] = name


DeviceName = Annotated[
    str | None, Option("--device", callback=_use_device, help="auto, cpu, cuda, cuda:N or mps; FEDDG_DEVICE.")
]
Assignments = Annotated[
    list[str] | None, Option("-S", "--set", help="Change a setting, as in -S rounds=5. Repeatable.")
]


@app.command()
def draw(folder: Annotated[Path, Argument(help="A new folder.")]) -> None:
    """Draw 100 small pictures of five objects at four sites, to try the other commands on."""
    from feddg.data.demo import draw_demo

    if folder.exists():
        raise FedDGError(f"{folder} exists: name a new folder")
    draw_demo(folder, per_class=5)


@app.command()
def check(data: Data, as_json: AsJson = False) -> None:
    """Count the images, and name what would spoil a result. One site's <class>/<image> folder will do."""
    from feddg.data.check import check_listing
    from feddg.data.sources import open_data
    from feddg.files import scratch_folder, work_directory
    from feddg.progress import aligned

    with scratch_folder() as scratch:
        found = check_listing(open_data(data, work_directory(scratch), one_site=True).listing)
    domains, classes, images = found.totals(0), found.totals(1), found.counts.total()
    if as_json:
        typer.echo(_json({"images": images, "classes": classes, "domains": domains, "problems": found.problems}))
    else:
        rows = [[name, *(found.counts[domain, name] for domain in domains), count] for name, count in classes.items()]
        table = aligned([["", *domains, "all"], *rows, ["all", *domains.values(), images]])
        typer.echo("\n".join([*table, "", *([f"- {problem}" for problem in found.problems] or ["No problems found."])]))
    raise typer.Exit(0 if found.can_run else 1)


@app.command()
def run(
    data: Data,
    out: Annotated[Path, Option(help="The folder for results, the report and the models.")],
    experiment: Annotated[
        str | None, Option(help="A name from params.yaml. By default mcsad with a GPU, frozen_dinov2 without.")
    ] = None,
    held_out: Annotated[list[str] | None, Option(help="Leave out only this domain. Repeatable.")] = None,
    assignments: Assignments = None,
    seed: Annotated[list[int] | None, Option(help="0 by default. Repeatable.")] = None,
    final: Annotated[
        bool | None, Option("--final/--no-final", help="Also train on all domains. The default without --held-out.")
    ] = None,
    name: Annotated[str | None, Option(help="A name for this variant in the tables.")] = None,
    params: Annotated[Path | None, Option(help="A params.yaml in place of the built-in one.")] = None,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Estimate accuracy at an unseen site by leaving each domain out, then train a model on all of them."""
    from feddg.params import parse_assignments

    settings = parse_assignments(assignments or [])
    from feddg.pipeline.run import run as run_experiment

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
    )
    _print_summary(records)
    typer.echo(f"\nReport: {out / 'index.html'}")
    if (models := out / ("model" if final else "models")).exists():
        typer.echo(f"Model: {models}")


@app.command()
def predict(
    model: Model,
    images: Images,
    out: Annotated[Path | None, Option(help="A .csv or .json file, in place of standard output.")] = None,
    as_json: AsJson = False,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Write a label and a confidence for each image, as CSV or JSON."""
    from feddg.files import csv_text
    from feddg.ownership import check_replaceable, replace_own

    if out and out.suffix.lower() not in (".csv", ".json"):
        raise FedDGError(f"--out must name a .csv or .json file, not {out}")
    if out:
        check_replaceable(out)
    from feddg.pipeline.predict import load_bundle

    predictions = load_bundle(model).predict(images, skip_unreadable=skip_unreadable)
    rows = [asdict(each) | {"confidence": round(each.confidence, 4)} for each in predictions]
    as_json = as_json or (out is not None and out.suffix.lower() == ".json")
    text = _json(rows) + "\n" if as_json else csv_text([list(rows[0]), *(list(row.values()) for row in rows)])
    if out:
        replace_own(out, text.encode())
    else:
        typer.echo(text, nl=False)


@app.command()
def evaluate(
    model: Model, data: Data, as_json: AsJson = False, skip_unreadable: Skip = False, device: DeviceName = None
) -> None:
    """Score a model on labelled images. One site's <class>/<image> folder will do."""
    from feddg.pipeline.predict import load_bundle
    from feddg.progress import aligned

    scores = load_bundle(model).evaluate(data, skip_unreadable=skip_unreadable)
    if as_json:
        typer.echo(_json(scores))
        return
    typer.echo(f"Accuracy: {scores['accuracy']:.2f}% of {scores['images']} images")
    for kind in ("class", "domain"):
        rows = [(name, f"{value:.1f}") for name, value in scores[f"per_{kind}"].items() if value is not None]
        if len(rows) > 1:
            typer.echo("\n".join(["", *aligned([(kind, "%"), *rows])]))


@app.command()
def explain(
    model: Model,
    images: Images,
    out: Annotated[Path, Option(help="The .png file to write.")],
    device: DeviceName = None,
) -> None:
    """Draw Grad-CAM for a CNN, or SAM's masks and the islands of agreement for CCNet."""
    import io

    from feddg.ownership import check_replaceable, replace_own
    from feddg.pipeline.predict import load_bundle

    if out.suffix.lower() != ".png":
        raise FedDGError(f"--out must name a .png file, not {out}")
    if out.resolve() in [image.resolve() for image in images]:
        raise FedDGError(f"{out} is one of the images, and would be overwritten")
    check_replaceable(out)
    content = io.BytesIO()
    load_bundle(model).explain(images).save(content, "png")
    replace_own(out, content.getvalue())


@app.command()
def grid(
    profile: Annotated[str | None, Option(help="In place of the one that params.yaml names.")] = None,
    experiment: Annotated[list[str] | None, Option(help="Only this one, or this pattern. Repeatable.")] = None,
    dataset: Annotated[list[str] | None, Option(help="Only this one. Repeatable.")] = None,
    held_out: Annotated[list[str] | None, Option(help="Only this domain. Repeatable.")] = None,
    seed: Annotated[list[int] | None, Option(help="Only this one. Repeatable.")] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Local processes; FEDDG_WORKERS, or one per GPU or core.")
    ] = None,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address; FEDDG_SCHEDULER.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what is done and left, and estimate the time.")] = False,
    device: DeviceName = None,
) -> None:
    """In a checkout, do a profile's runs on several workers. `dvc repro` then only collects them."""
    from feddg.files import work_directory
    from feddg.params import read_params
    from feddg.pipeline.estimate import describe_progress
    from feddg.pipeline.grid import fill_grid, grid_jobs
    from feddg.pipeline.workers import open_workers

    sys.path.append(str(Path("plugins").resolve()))
    only = {"experiments": experiment, "datasets": dataset, "held_out": held_out, "seeds": seed}
    params = read_params(Path("params.yaml")).sliced(profile, **only)
    work = work_directory()
    with open_workers(workers, scheduler) as pool, grid_jobs(params, work) as jobs:
        if dry_run:
            typer.echo("\n".join(describe_progress(jobs, work, pool)))
        else:
            fill_grid(jobs, work, pool)
            typer.echo(f"{len(jobs)} runs are in {work}. `dvc repro` on the same profile collects them.")


def _print_summary(records: list[dict[str, Any]]) -> None:
    from feddg.reporting.formats import plain_text
    from feddg.reporting.series import group_records
    from feddg.reporting.tables import summary_tables

    typer.echo("\n\n".join(map(plain_text, summary_tables(group_records(records, {})))))


def _json(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False)


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    with exit_on_error():
        app()
