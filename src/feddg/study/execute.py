"""Spreads runs and the cache's missing images over workers. What depends on the hardware is decided on a worker."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from feddg.compute.device import keep_freed_memory, select_device
from feddg.compute.workers import Workers, describe_failure
from feddg.core.files import digest
from feddg.core.progress import metering, say
from feddg.data.dataset import Dataset
from feddg.errors import FedDGError
from feddg.federation.optimizers import load_optimizers
from feddg.federation.tracking import check_tracking
from feddg.pretrained.cache import Cache, image_key, open_cache
from feddg.pretrained.options import IMAGE_SIZE
from feddg.records.fit import Fit
from feddg.settings.resolve import Settings
from feddg.settings.versions import code_hash
from feddg.study.cost import work_left
from feddg.study.job import Job, run_job

# Each share loads the frozen models anew.
_MOST_IMAGES_IN_A_SHARE = 512


def one_per_cache(jobs: Sequence[Job]) -> list[Job]:
    """Return one job for each distinct cache and data set that these jobs read."""
    kept = {"parts", "encoder", "precision", "keep_aspect"}
    cached = [job for job in jobs if job.settings.frozen]
    return list({(job.dataset.name, job.settings.model_dump_json(include=kept)): job for job in cached}.values())


def run_jobs(jobs: Sequence[Job], work: Path, workers: Workers) -> list[Fit]:
    """Fill the cache and run the jobs. A run that fails stops no other, and all failures are named at the end."""
    return [fit for fit in try_jobs(jobs, work, workers, ()) if fit]


def try_jobs(
    jobs: Sequence[Job], work: Path, workers: Workers, excused: tuple[type[Exception], ...]
) -> list[Fit | None]:
    """Run the jobs as `run_jobs` does, but return None for a run that fails with one of the errors `excused`."""
    check_tracking()
    left = work_left_by(workers, jobs, work)
    for job in one_per_cache([job for job, some in zip(jobs, left, strict=True) if some]):
        fill_cache(job.dataset, job.settings, work, workers)
    # The runs that are done come first, so that the last ones can share out the cores.
    order = sorted(range(len(jobs)), key=lambda position: left[position] > 0)
    cores = [1] * left.count(0) + workers.cores_for(len(jobs) - left.count(0))
    calls = [(jobs[p], work, code_hash(jobs[p].settings), count) for p, count in zip(order, cores, strict=True)]
    if any(left):
        load_optimizers()
    finished: dict[int, Fit] = {}
    failures: dict[int, str] = {}
    with metering("training", sum(left)) as meter:
        for place, outcome in workers.each(_run_same_code, calls):
            job = jobs[position := order[place]]
            if isinstance(outcome, excused):
                say(f"Going on without {outcome}")
            elif isinstance(outcome, Exception):
                cause = describe_failure(outcome)
                failures[position] = cause if cause.startswith(job.label) else f"{job.label}: {cause}"
                if len(finished) + len(failures) < len(jobs):
                    say(f"{job.label} failed. The other runs go on.")
            else:
                finished[position] = outcome
                if left[position] and len(jobs) > 1:
                    say(f"Done, {len(finished)} of {len(jobs)}: {job.label}.")
            meter.reach(sum(left[position] for position in (*finished, *failures)))
    if failures:
        causes = [failures[position] for position in sorted(failures)]
        heading = [f"{len(causes)} of {len(jobs)} runs failed:"] if len(jobs) > 1 else []
        raise FedDGError("\n  - ".join(heading + causes))
    return list(map(finished.get, range(len(jobs))))


def fill_cache(
    dataset: Dataset, settings: Settings, work: Path, workers: Workers, rows: list[int] | None = None
) -> None:
    """Share out `rows` among the workers, or else the images that the cache lacks."""
    if not (rows := rows or workers.all(missing_rows, [(dataset, settings, work)])[0]):
        return
    count = min(len(rows), workers.count * math.ceil(len(rows) / (workers.count * _MOST_IMAGES_IN_A_SHARE)))
    # The first share alone says how much disk all of the images will take.
    calls = [(dataset, settings, work, rows[start::count], 0 if start else len(rows)) for start in range(count)]
    with metering("parts" if settings.parts and settings.image_size else "features", len(rows)) as meter:
        for done, (_, outcome) in enumerate(workers.each(_fill, calls), start=1):
            if isinstance(outcome, Exception):
                raise FedDGError(describe_failure(outcome)) from outcome
            meter.reach(done * (len(rows) // count))


def work_left_by(workers: Workers, jobs: Sequence[Job], work: Path) -> list[float]:
    """Return each job's work left, as a worker sees it: a run's key holds the precision of the hardware."""
    return workers.all(_work_left, [(jobs, work)])[0]


def _work_left(jobs: Sequence[Job], work: Path) -> list[float]:
    return [work_left(job, work) for job in jobs]


def missing_rows(dataset: Dataset, settings: Settings, work: Path) -> list[int]:
    cache, pixels = _cache(dataset, settings, work)
    return cache.missing(pixels)


def _fill(dataset: Dataset, settings: Settings, work: Path, rows: list[int], forecast_for: int) -> None:
    keep_freed_memory()
    cache, pixels = _cache(dataset, settings, work)
    cache.fill(pixels, rows, forecast_for)


def cache_digest(dataset: Dataset, settings: Settings, work: Path) -> str:
    """Return one hash of the cache's key and of the entries under which it holds this data set."""
    cache, pixels = _cache(dataset, settings, work)
    return digest(cache.key, list(map(image_key, pixels)))[:16]


def _cache(dataset: Dataset, settings: Settings, work: Path) -> tuple[Cache, np.ndarray]:
    assert settings.frozen is not None
    cache = open_cache(settings.frozen, select_device(settings.precision), work)
    return cache, dataset.pixels(IMAGE_SIZE, settings.keep_aspect)


def _run_same_code(job: Job, work: Path, code: str, cores: int) -> Fit:
    if not job.dataset.folder.is_dir():
        raise FedDGError(f"a worker cannot see {job.dataset.folder}: all must share it, at that path")
    if code_hash(job.settings) != code:
        raise FedDGError("a worker has other code than this checkout: update it, and start it again")
    return run_job(job, work, cores)
