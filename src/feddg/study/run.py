"""Studies of one data set without DVC: estimates, a report, and models to ship."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from feddg.bundle.calibrate import question_of
from feddg.bundle.inputs import image_sizes
from feddg.compute.device import select_device
from feddg.compute.workers import Workers, own_workers
from feddg.core.files import close_work_directory, scratch_folder, work_directory
from feddg.core.progress import say
from feddg.core.ranges import Searchable
from feddg.data.builtin.catalog import BENCHMARKS
from feddg.data.checks.check import check_runnable
from feddg.data.ingest import add_stores, ingest
from feddg.data.listing.columns import ColumnNames
from feddg.data.sources import BUILT_IN, open_data
from feddg.errors import FedDGError
from feddg.records.record import Record
from feddg.settings.experiments import experiment_layers, family_layers
from feddg.settings.params import AUTO, Layer, Params, lookup, nested, read_params
from feddg.study.default.select import Families
from feddg.study.local import LocalSites
from feddg.study.output import check_output, publish
from feddg.study.search import Tuning, check_ranges
from feddg.study.space import Space
from feddg.study.spec import Candidate, Fixed, Selection, Study


def run(
    data: str | Path,
    out: str | Path,
    *,
    experiment: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    held_out: str | Sequence[str] = (),
    seeds: Sequence[int] = (0,),
    final: bool | None = None,
    name: str | None = None,
    params: str | Path | None = None,
    skip_unreadable: bool = False,
    columns: Mapping[str, str | None] | None = None,
    budget: float | None = None,
    controls: bool | None = None,
    images: bool = True,
    positive: str | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
    prevalence: float | None = None,
) -> list[dict[str, Any]]:
    """Leave each domain out in turn, or those in `held_out`, and return the record of each run.

    Without `experiment` it shapes the default model for each fold, within `budget` minutes. Several experiments are
    all run, and the last one's models are kept in `model/`. `settings` maps dotted keys to values. `final` also trains
    on all domains, which is the default without `held_out`. `name` labels the runs in place of the experiment's name.
    `sensitivity` or `specificity` makes finding the class `positive` at that rate the study's question.
    """
    held_out = [held_out] if isinstance(held_out, str) else held_out
    experiments = [experiment] if isinstance(experiment, str) else list(dict.fromkeys(experiment or [AUTO]))
    presets, changes = read_params(Path(params) if params else None), nested(settings or {})
    if budget is not None and not (AUTO in experiments and 0 <= budget < math.inf):
        raise FedDGError("a budget is a number of minutes, 0 or more, for choosing: it does not go with an experiment")
    if name and len(experiments) > 1:
        raise FedDGError("--name labels one experiment, and several are given: run each with a name of its own")

    question = question_of(positive, sensitivity, specificity, prevalence)

    def studies(built_in: str) -> list[Study]:
        return [
            Study(
                name or each,
                selection_of(presets, each, changes, built_in, budget),
                held_out or None,
                seeds,
                final=not held_out if final is None else final,
                controls=controls,
                gains=each == AUTO,
                keeps_models=True,
                draws=images,
                question=question,
            )
            for each in experiments
        ]

    with own_workers() as workers:
        records = run_studies(studies, Path(data), Path(out), workers, columns, skip_unreadable, images=images)
    return [record.as_dict() for record in records]


def search(
    data: Path,
    out: Path,
    presets: Params,
    experiments: Sequence[str],
    workers: Workers,
    *,
    trials: int,
    sampler: Literal["random", "optuna"] = "random",
    leave_out: bool = False,
    seeds: Sequence[int] = (0,),
    settings: Layer,
    ranges: Mapping[str, Searchable],
    held_out: Sequence[str] = (),
    columns: ColumnNames = None,
    skip_unreadable: bool = False,
) -> list[Record]:
    """Tune each experiment with the first seed, train it with every seed, and return the records of those runs."""

    def studies(built_in: str) -> list[Study]:
        spaces = [
            Space(name, experiment_layers(presets, name, built_in), nested(settings), ranges, bool(built_in))
            for name in dict.fromkeys(experiments)
        ]
        check_ranges(spaces, ranges)
        return [Study(each.name, Tuning(each, trials, sampler, leave_out), held_out or None, seeds) for each in spaces]

    return run_studies(studies, data, out, workers, columns, skip_unreadable)


def selection_of(presets: Params, experiment: str, changes: Layer, built_in: str, budget: float | None) -> Selection:
    """Return how an experiment's folds get their settings. `built_in` names the data set, unless it is a user's."""
    if experiment == AUTO:
        families = family_layers(presets, changes, built_in)
        return Families([Candidate.family(name, layers) for name, layers in families.items()], budget)
    layers = [*experiment_layers(presets, experiment, built_in), changes]
    return Fixed(Candidate.of(experiment, layers, is_benchmark=bool(built_in)))


def run_studies(
    studies_on: Callable[[str], Sequence[Study]],
    data: Path,
    out: Path,
    workers: Workers,
    columns: ColumnNames,
    skip_unreadable: bool,
    *,
    images: bool = True,
) -> list[Record]:
    """Read the data, run the studies and add them to `out`.

    `studies_on` is given the name of a built-in data set, which may have settings of its own, or else "".
    """
    # Mistakes in the settings show before any image is read.
    studies = studies_on(str(data) if str(data) in BUILT_IN else "")
    settings = [candidate.settings for study in studies for candidate in study.selection.candidates]
    select_device(settings[0].precision)
    check_output(out, data if data.exists() else None)
    work, published_split = work_directory(out / ".work"), any(each.split.kind == "published" for each in settings)
    with ExitStack() as stack:
        opened = stack.enter_context(open_data(data, work, published_split=published_split, columns=columns))
        studies = studies_on(opened.name) if opened.listing.built_in else studies
        settings = [candidate.settings for study in studies for candidate in study.selection.candidates]
        held_out = [site for study in studies for site in study.held_out or ()]
        for site in held_out:
            lookup(dict.fromkeys(sorted({found.domain for found in opened.listing.images})), site, "domain")
        for question in (study.question for study in studies if study.question and study.question.positive):
            lookup(dict.fromkeys(sorted({found.label for found in opened.listing.images})), question.positive, "class")
        close_work_directory(work)
        scratch = stack.enter_context(scratch_folder(work))
        # A cluster's workers must be able to read it.
        scratch.chmod(work.stat().st_mode)
        sizes, private = set().union(*map(image_sizes, settings)), any(each.privacy.private for each in settings)
        dataset = ingest(
            opened.name, opened.listing, sizes, scratch / "images", skip_unreadable=skip_unreadable, private=private
        )
        if empty := next((site for site in held_out if site not in dataset.domains), None):
            raise FedDGError(f"{empty} cannot be held out: none of its images can be read")
        check_runnable(dataset, held_out or dataset.domains)
        counts = f"{len(dataset.items):,} images of {len(dataset.classes)} classes"
        say(f"{dataset.name}: {counts} in {len(dataset.domains)} domains.")
        sites = LocalSites(dataset, work, workers)
        may_pad = any("keep_aspect" in each.open for study in studies for each in study.selection.candidates)
        if may_pad and any(sites.shapes([site]).vary for site in sites.names):
            add_stores(dataset, opened.listing, {store._replace(keep_aspect=True) for store in sizes})
        done = [(study.run(sites), study.key(sites)) for study in studies]
    published = opened.listing.built_in and opened.name in BENCHMARKS
    warnings = [*dataset.warnings, *(f"skipped as unreadable: {path}" for path in dataset.skipped)]
    return [
        record
        for fits, key in done
        for record in publish(out, fits, key, published=published, images=images, warnings=warnings)
    ]
