"""One experiment on one data set, without DVC: estimates, a report, and models to ship."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from feddg.config import Settings, resolve
from feddg.data.benchmarks import BENCHMARKS
from feddg.data.check import check_runnable
from feddg.data.dataset import MANIFEST, Dataset
from feddg.data.ingest import ingest
from feddg.data.sources import BUILT_IN, open_data
from feddg.data.split import make_split
from feddg.device import select_device, usable_cards
from feddg.errors import FedDGError
from feddg.evaluation.records import Record
from feddg.files import scratch_folder, work_directory
from feddg.params import lookup, nested, read_params
from feddg.pipeline.cost import work_left
from feddg.pipeline.grid import fill_grid
from feddg.pipeline.inputs import image_sizes
from feddg.pipeline.job import Job
from feddg.pipeline.publish import check_output, publish
from feddg.pipeline.workers import Workers, own_workers
from feddg.progress import say


def default_experiment() -> str:
    return "mcsad" if usable_cards() else "frozen_dinov2"


def run(
    data: str | Path,
    out: str | Path,
    *,
    experiment: str | None = None,
    settings: Mapping[str, Any] | None = None,
    held_out: str | Sequence[str] = (),
    seeds: Sequence[int] = (0,),
    final: bool | None = None,
    name: str | None = None,
    params: str | Path | None = None,
    skip_unreadable: bool = False,
) -> list[Record]:
    """Leave each domain out in turn, or those in `held_out`, and return a record of each run.

    `settings` maps dotted keys to values. `final` also trains on all domains, which is the default
    without `held_out`. `name` labels the runs in place of the experiment's name.
    """
    data, out, experiment = Path(data), Path(out), experiment or default_experiment()
    held_out = [held_out] if isinstance(held_out, str) else list(dict.fromkeys(held_out))
    final = not held_out if final is None else final
    presets, changes = read_params(Path(params) if params else None), nested(settings or {})

    def settings_for(dataset: str) -> Settings:
        return resolve([*presets.layers(experiment, dataset, None), changes])

    # Mistakes show before any image is read.
    expected = settings_for(str(data) if str(data) in BUILT_IN else "")
    select_device(expected.precision)
    if not seeds or min(seeds) < 0:
        raise FedDGError("give one seed or more, none of them negative")
    check_output(out, data if data.exists() else None)
    work = work_directory(out / ".work")
    opened = open_data(data, work, published_split=expected.split.kind == "published")
    resolved = settings_for(opened.name if opened.built_in else "")
    domains = held_out or sorted({found.domain for found in opened.listing.images})
    for domain in held_out:
        lookup(dict.fromkeys(sorted({found.domain for found in opened.listing.images})), domain, "domain")
    _remove_unlocked_stores(work)
    with scratch_folder(work) as scratch, own_workers() as workers:
        folder = scratch / "images"
        dataset = ingest(opened.name, opened.listing, image_sizes(resolved), folder, skip_unreadable=skip_unreadable)
        if empty := next((domain for domain in held_out if domain not in dataset.domains), None):
            raise FedDGError(f"{empty} cannot be held out: none of its images can be read")
        check_runnable(dataset)
        whole = Job(name or experiment, resolved, dataset, make_split(dataset, resolved.split), None, seeds[0], True)
        jobs = [
            replace(whole, held_out=domain, seed=seed, keep_weights=keeps)
            for domain in domains
            if domain in dataset.domains
            for seed in dict.fromkeys(seeds)
            for keeps in [resolved.keeps_model(first_seed=seed == seeds[0], by_default=True)]
        ] + [whole] * final
        _announce(jobs, dataset, work, workers)
        runs = fill_grid(jobs, work, workers)
        published = opened.built_in and opened.name in BENCHMARKS
        return publish(out, resolved, runs, whole.store(work).key, published=published)


def _announce(jobs: Sequence[Job], dataset: Dataset, work: Path, workers: Workers) -> None:
    settings, left = jobs[0].settings, [each for job in jobs if (each := work_left(job, work))]
    estimates, hardware = sum(job.held_out is not None for job in jobs), select_device(settings.precision).describe()
    sizes = f"{len(dataset.items):,} images of {len(dataset.classes)} classes in {len(dataset.domains)} domains"
    runs = f"{estimates} with a domain left out" + " and 1 on all domains" * (estimates < len(jobs))
    model = f"{settings.backbone} at {settings.image_size} px" if settings.image_size else "a head on frozen features"
    steps = settings.method_types[settings.aggregator].trains
    amount = f"{settings.rounds} rounds each, about {sum(left):,.0f} images through it" if steps else "in closed form"
    cores = f" on {workers.count} cores" * (workers.count > 1)
    say(f"{jobs[0].experiment} on {dataset.name}: {sizes}.")
    say(f"Runs: {runs}; {len(jobs) - len(left)} done already. They train {model}, {amount}.")
    say(f"Hardware: {hardware['device']}, {hardware['precision']}{cores}. If it is stopped, the same command resumes.")


def _remove_unlocked_stores(work: Path) -> None:
    """A killed run of the first release left its pixel store in a folder that has no lock."""
    for folder in work.glob(f"tmp{'[a-z0-9_]' * 8}"):
        names = {file.name for file in folder.rglob("*") if not file.is_dir()}
        if MANIFEST in names and all(name in (MANIFEST, "dataset.json") or name.endswith(".uint8") for name in names):
            shutil.rmtree(folder, ignore_errors=True)
