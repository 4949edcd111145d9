"""One experiment on one data set, without DVC: estimates, a report, and models to ship."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from feddg.config import resolve
from feddg.data.benchmarks import BENCHMARKS
from feddg.data.check import check_runnable
from feddg.data.ingest import ingest
from feddg.data.sources import open_data
from feddg.data.split import make_split
from feddg.errors import FedDGError
from feddg.evaluation.records import Record, file_safe, read_records
from feddg.files import work_directory
from feddg.params import lookup, nested, read_params
from feddg.pipeline.bundle import check_replaceable, write_bundle
from feddg.pipeline.inputs import image_sizes
from feddg.pipeline.job import WEIGHTS, Job, run_job
from feddg.pipeline.plan import identity
from feddg.pipeline.report import keep_run, write_run_report
from feddg.reporting.card import model_card


def default_experiment() -> str:
    return "mcsad" if torch.cuda.is_available() else "frozen_dinov2"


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
    out, experiment = Path(out), experiment or default_experiment()
    held_out = [held_out] if isinstance(held_out, str) else list(dict.fromkeys(held_out))
    final = not held_out if final is None else final
    presets, changes = read_params(Path(params) if params else None), nested(settings or {})
    # Mistakes show before any image is read.
    resolve([*presets.layers(experiment, "", None), changes])
    read_records(out / "records")
    if final:
        check_replaceable(out / "model")
    if not seeds or min(seeds) < 0:
        raise FedDGError("give one seed or more, none of them negative")
    if out.resolve().is_relative_to(Path(data).resolve()):
        raise FedDGError(f"the output folder {out} lies inside the data, where its figures would count as images")
    work = work_directory(out / ".work")
    opened = open_data(Path(data), work)
    resolved = resolve([*presets.layers(experiment, opened.name if opened.built_in else "", None), changes])
    domains = dict.fromkeys(sorted({found.domain for found in opened.listing.images}))
    for domain in held_out:
        lookup(domains, domain, "domain")
    work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=work) as scratch:
        folder = Path(scratch, "images")
        dataset = ingest(opened.name, opened.listing, image_sizes(resolved), folder, skip_unreadable=skip_unreadable)
        check_runnable(dataset, warn=not opened.built_in)
        job = Job(name or experiment, resolved, dataset, make_split(dataset, resolved.split), None, seeds[0], True)
        estimate = partial(_estimate, job, out, work)
        records = [estimate(domain, seed) for domain in held_out or dataset.domains for seed in dict.fromkeys(seeds)]
        current = {job.experiment: {dataset.name: identity(resolved) | {"data": records[0]["data"]}}}
        write_run_report(out, dataset.name, current, published=opened.built_in and opened.name in BENCHMARKS)
        if final:
            done = run_job(job, work)
            write_bundle(out / "model", resolved, done.result, done.folder / WEIGHTS, model_card(done.result, records))
    return records


def _estimate(final: Job, out: Path, work: Path, domain: str, seed: int) -> Record:
    """The first seed's model is kept."""
    job = replace(final, held_out=domain, seed=seed, keep_weights=seed == final.seed)
    done = run_job(job, work)
    record = keep_run(out, done.result, done.figures)
    if job.keep_weights:
        folder = out / "models" / f"without-{file_safe(domain)}"
        write_bundle(folder, job.settings, done.result, done.folder / WEIGHTS, model_card(done.result, [record]))
    return record
