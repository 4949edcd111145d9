"""`feddg flower`."""

import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from feddg.cli.model import asked_operating_point
from feddg.cli.options import (
    AsJson,
    Assignments,
    Command,
    DomainColumn,
    GroupColumn,
    GroupPattern,
    LabelColumn,
    Model,
    PathColumn,
    Positive,
    Prevalence,
    Sensitivity,
    Skip,
    Specificity,
    SubgroupColumns,
    json_text,
    named_columns,
)
from feddg.cli.train import print_summary
from feddg.errors import require_extra

if TYPE_CHECKING:
    from feddg.records.record import Record

app = typer.Typer(
    help="Train across real sites, whose images never leave them.", no_args_is_help=True, rich_markup_mode=None
)

Experiment = Annotated[
    str | None,
    Option(help="A name from params.yaml, or NAME+METHOD. By default, or with auto, the sources shape an ensemble."),
]
Budget = Annotated[float | None, Option(help="Minutes of two cores for the default model, as for `feddg run`.")]
Out = Annotated[Path, Option(help="The folder for results, the report and the models.")]
Controls = Annotated[bool, Option(help="Also train each site alone, and score its model at the others.")]
SiteFolder = Annotated[Path, Argument(help="This site's folder from `init`.")]
SiteData = Annotated[Path, Argument(help="This site's <class>/<image> folder, archive or label file.")]
EvaluateOnly = Annotated[
    bool,
    Option("--evaluate-only", help="Take part in `feddg flower evaluate` alone, and prepare nothing for training."),
]
Allowed = Annotated[
    list[str] | None, Option(help="A plugin, weights file or hub model that the study may name. Repeatable.")
]


@app.command(cls=Command)
def init(
    folder: Annotated[Path, Argument(help="A new folder.")],
    server: Annotated[str, Option(help="The host:port at which the sites will reach the server.")],
    classes: Annotated[list[str], Option("--class", help="A class's folder name. Repeatable.")],
    site: Annotated[list[str] | None, Option(help="A site's name. Its key is made here. Repeatable.")] = None,
    request: Annotated[list[Path] | None, Option(help="The request of a site with its own key. Repeatable.")] = None,
    listen: Annotated[str | None, Option(help="The address:port to listen on, if it differs from --server.")] = None,
    experiment: Experiment = None,
    budget: Budget = None,
    positive: Positive = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    prevalence: Prevalence = None,
    subgroup_columns: SubgroupColumns = None,
    assignments: Assignments = None,
    controls: Controls = True,
) -> None:
    """Write a folder for the server and one for each site, with the study, certificates and keys."""
    _start()
    from feddg.core.schema import validated
    from feddg.flower.admin.certificates import AUTHORITY, fingerprint
    from feddg.flower.admin.key_requests import key_fingerprint, read_requests
    from feddg.flower.agreement import Agreement
    from feddg.flower.credentials import site_folder, write_folders

    keys = read_requests(request or ())
    site = [*(site or ()), *keys]
    given = {"server": server, "listen": listen, "sites": site, "classes": classes, "controls": controls}
    study = _study(experiment, assignments, budget, positive, sensitivity, specificity, prevalence, subgroup_columns)
    write_folders(folder, validated(Agreement, {**given, **study}), keys)
    typer.echo(f"Keep {folder / 'server'}. Hand each site its own folder, by a channel that you trust:")
    for name in site:
        own_key = f", for its own key {key_fingerprint(keys[name])}" if name in keys else ""
        typer.echo(f"  {name}: {site_folder(folder, name)}{own_key}")
    typer.echo(f"The fingerprint of the server's authority: {fingerprint(folder / 'server' / AUTHORITY)}")
    typer.echo("A site sends nothing readable until its owner agrees in policy.yaml. `feddg flower preview` says what.")


@app.command("server", cls=Command)
def run_server(folder: Annotated[Path, Argument(help="The server's folder from `init`.")], out: Out) -> None:
    """Open the study's port, run the study and stop. The same command resumes it."""
    _start()
    from feddg.flower.agreement import read_agreement
    from feddg.flower.launch import listening
    from feddg.flower.server import run_study
    from feddg.study.output import check_output

    (agreement := read_agreement(folder)).resolved()
    check_output(out)
    with listening(folder) as link:
        records = run_study(agreement, link, out)
    _show(records, out)


@app.command(cls=Command)
def evaluate(
    folder: Annotated[Path, Argument(help="The server's folder from `init`.")],
    model: Model,
    site: Annotated[
        list[str] | None, Option(help="A site to ask. By default all that the model did not train on. Repeatable.")
    ] = None,
    as_json: AsJson = False,
    positive: Positive = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
) -> None:
    """Score a finished model at remote sites. They send summaries alone, and run no code of the model's."""
    _start()
    from feddg.bundle.bundle import load_bundle
    from feddg.bundle.evaluate import as_text
    from feddg.bundle.loaded import find_bundle
    from feddg.flower.agreement import read_agreement
    from feddg.flower.bundles.evaluate import evaluate_at_sites, sites_to_ask
    from feddg.flower.launch import listening

    agreement, model = read_agreement(folder), find_bundle(model)
    sites = sites_to_ask(agreement, model, site or ())
    point = asked_operating_point(load_bundle(model), positive, sensitivity, specificity)
    with listening(folder) as link:
        scores = evaluate_at_sites(agreement, link, model, sites, point)
    typer.echo(json_text(scores) if as_json else as_text(scores))


@app.command("site", cls=Command)
def run_site(
    folder: SiteFolder,
    data: SiteData,
    allow: Allowed = None,
    evaluate_only: EvaluateOnly = False,
    skip_unreadable: Skip = False,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    group_column: GroupColumn = None,
    group_pattern: GroupPattern = None,
) -> None:
    """Prepare this site's images, then answer the server until Ctrl-C."""
    _start()
    from feddg.flower.node import stay_connected
    from feddg.flower.site import opened_site

    columns = named_columns(path_column, None, label_column, group_column, group_pattern)
    with opened_site(
        folder, data, allow or (), columns, skip_unreadable=skip_unreadable, trains=not evaluate_only
    ) as site:
        stay_connected(folder, site.answer, threading.Event())


@app.command(cls=Command)
def preview(
    folder: SiteFolder,
    data: SiteData,
    allow: Allowed = None,
    evaluate_only: EvaluateOnly = False,
    skip_unreadable: Skip = False,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    group_column: GroupColumn = None,
    group_pattern: GroupPattern = None,
) -> None:
    """Show what the study would send from this site, and what its policy would refuse. Nothing leaves."""
    _start()
    from feddg.flower.preview import what_would_leave
    from feddg.flower.site import opened_site

    columns = named_columns(path_column, None, label_column, group_column, group_pattern)
    with opened_site(
        folder, data, allow or (), columns, skip_unreadable=skip_unreadable, trains=not evaluate_only
    ) as site:
        typer.echo(what_would_leave(site))


@app.command(cls=Command)
def key(folder: SiteFolder) -> None:
    """Print this site's public key for masking, as a line for the other sites' policies. Run it at the site."""
    _start()
    from feddg.flower.preview import key_line

    typer.echo(key_line(folder))


@app.command(cls=Command)
def audit(folder: SiteFolder) -> None:
    """Show what has left this site, what it refused, and the privacy budget that it has spent."""
    _start()
    from feddg.flower.preview import what_has_left

    typer.echo(what_has_left(folder))


@app.command("try", cls=Command)
def try_it(
    data: Annotated[Path, Argument(help="The data, as for `feddg run`. Each domain becomes a site.")],
    out: Out,
    experiment: Experiment = None,
    budget: Budget = None,
    positive: Positive = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    prevalence: Prevalence = None,
    subgroup_columns: SubgroupColumns = None,
    held_out: Annotated[
        list[str] | None, Option(help="Leave out only this site, and train no final model. Repeatable.")
    ] = None,
    assignments: Assignments = None,
    controls: Controls = True,
    path_column: PathColumn = None,
    domain_column: DomainColumn = None,
    label_column: LabelColumn = None,
    group_column: GroupColumn = None,
    group_pattern: GroupPattern = None,
) -> None:
    """Start a server and its sites on loopback, run a study, and stop them all."""
    _start()
    from feddg.flower.trial import try_on_loopback

    study = _study(experiment, assignments, budget, positive, sensitivity, specificity, prevalence, subgroup_columns)
    study |= {"held_out": held_out or None, "final": not held_out, "controls": controls}
    columns = named_columns(path_column, domain_column, label_column, group_column, group_pattern, subgroup_columns)
    _show(try_on_loopback(data, out, study, columns), out)


def _study(
    experiment: str | None,
    assignments: list[str] | None,
    budget: float | None,
    positive: str | None,
    sensitivity: float | None,
    specificity: float | None,
    prevalence: float | None,
    subgroups: list[str] | None,
) -> dict[str, object]:
    """Return the keys of study.yaml that `init` and `try` both take."""
    from feddg.flower.agreement import default_experiment
    from feddg.settings.params import parse_assignments

    settings = parse_assignments(assignments or [])
    return {
        "experiment": experiment or default_experiment(settings),
        "settings": settings,
        "budget": budget,
        "positive": positive,
        "sensitivity": sensitivity,
        "specificity": specificity,
        "prevalence": prevalence,
        "subgroups": subgroups or (),
    }


def _show(records: "list[Record]", out: Path) -> None:
    if records:
        print_summary(records, out)
    typer.echo(f"Results and models: {out}")


def _start() -> None:
    require_extra("flwr", "flower")
    # As an exception, so that a site signs off, and the processes which were started are stopped.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
