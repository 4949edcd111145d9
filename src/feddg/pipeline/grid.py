"""Spreads runs and the parts cache over workers. Whatever depends on the hardware is decided on a worker."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from feddg.config import Settings
from feddg.data.dataset import Dataset
from feddg.data.split import make_split
from feddg.device import keep_freed_memory, select_device
from feddg.errors import Diverged, FedDGError
from feddg.federation.optimizers import load_optimizers
from feddg.files import scratch_folder
from feddg.params import Params
from feddg.parts.cache import FORMAT
from feddg.parts.options import IMAGE_SIZE
from feddg.pipeline.code import code_hash
from feddg.pipeline.cost import work_left
from feddg.pipeline.inputs import open_cache
from feddg.pipeline.job import Finished, Job, run_job
from feddg.pipeline.plan import data_needs, plan_tasks
from feddg.pipeline.prepare import prepare_planned
from feddg.pipeline.workers import Workers, describe_failure
from feddg.progress import metering, say
from feddg.tracking import check_tracking

# Each share loads the frozen models anew.
_MOST_IMAGES_IN_A_SHARE = 512


@contextmanager
def grid_jobs(params: Params, work: Path) -> Iterator[list[Job]]:
    """The jobs that `dvc repro` would run. Their pixel stores lie in `work` meanwhile, where workers can read them."""
    tasks = plan_tasks(params)
    with scratch_folder(work) as scratch:
        scratch.chmod(work.stat().st_mode)
        datasets = {
            name: prepare_planned(name, scratch / name, work, **data_needs(params, tasks, name))
            for name in dict.fromkeys(task.dataset for task in tasks)
        }
        splits = {
            (name, options): make_split(datasets[name], options)
            for name, options in {(task.dataset, task.settings.split) for task in tasks}
        }
        yield [job for t in tasks for job in t.jobs(datasets[t.dataset], splits[t.dataset, t.settings.split])]


def fill_grid(jobs: Sequence[Job], work: Path, workers: Workers) -> list[Finished]:
    _fill_all_parts(jobs, work, workers)
    return run_jobs(jobs, work, workers)


def one_per_cache(jobs: Sequence[Job]) -> list[Job]:
    kept = {"parts", "encoder", "precision", "keep_aspect"}
    cached = [job for job in jobs if job.settings.parts or job.settings.encoder]
    return list({(job.dataset.name, job.settings.model_dump_json(include=kept)): job for job in cached}.values())


def run_jobs(jobs: Sequence[Job], work: Path, workers: Workers) -> list[Finished]:
    """A run that fails does not stop the others. All failures are named at the end."""
    return list(_finished(jobs, work, workers, ()).values())


def run_trials(jobs: Sequence[Job], work: Path, workers: Workers) -> list[Finished | None]:
    """As `fill_grid`, with None for a run that diverges."""
    _fill_all_parts(jobs, work, workers)
    return list(map(_finished(jobs, work, workers, (Diverged,)).get, range(len(jobs))))


def _fill_all_parts(jobs: Sequence[Job], work: Path, workers: Workers) -> None:
    for job in one_per_cache(jobs):
        if job.settings.parts:
            fill_parts(job.dataset, job.settings, work, workers)


def _finished(
    jobs: Sequence[Job], work: Path, workers: Workers, expected: tuple[type[Exception], ...]
) -> dict[int, Finished]:
    check_tracking()
    (left,) = workers.all(_work_left, [(jobs, work)])
    # Features are no stage's output, so they are made here, and only for runs that are left.
    for job in one_per_cache([job for job, some in zip(jobs, left, strict=True) if some and job.settings.encoder]):
        fill_cache(job.dataset, job.settings, work, workers)
    # The runs that are done come first, so that the last ones can share out the cores.
    order = sorted(range(len(jobs)), key=lambda position: left[position] > 0)
    cores = [1] * left.count(0) + workers.cores_for(len(jobs) - left.count(0))
    calls = [(jobs[p], work, code_hash(jobs[p].settings), count) for p, count in zip(order, cores, strict=True)]
    if any(left):
        load_optimizers()
    finished: dict[int, Finished] = {}
    failures: dict[int, str] = {}
    with metering("training", sum(left)) as meter:
        for place, outcome in workers.each(_run_same_code, calls):
            job = jobs[position := order[place]]
            if isinstance(outcome, expected):
                say(f"{job.label} diverged.")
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
        raise FedDGError("\n  - ".join([f"{len(causes)} of {len(jobs)} runs failed:"] * (len(jobs) > 1) + causes))
    return dict(sorted(finished.items()))


def fill_parts(dataset: Dataset, settings: Settings, work: Path, workers: Workers) -> dict[str, Any]:
    """Compute what the cache lacks, and return the index of the data set's entries."""
    fill_cache(dataset, settings, work, workers)
    return workers.all(_index, [(dataset, settings, work)])[0]


def fill_cache(dataset: Dataset, settings: Settings, work: Path, workers: Workers) -> None:
    where = dataset, settings, work
    if rows := workers.all(missing_parts, [where])[0]:
        count = workers.count * -(len(rows) // -(workers.count * _MOST_IMAGES_IN_A_SHARE))
        shares = [rows[start::count] for start in range(min(count, len(rows)))]
        # The first share's first images tell how much disk all will take.
        calls = [(*where, share, len(rows) * (share is shares[0])) for share in shares]
        with metering("parts" if settings.parts and settings.image_size else "features", len(rows)) as meter:
            for done, (_, outcome) in enumerate(workers.each(_fill, calls), start=1):
                if isinstance(outcome, Exception):
                    raise FedDGError(describe_failure(outcome)) from outcome
                meter.reach(done * (len(rows) // len(shares)))


def _work_left(jobs: Sequence[Job], work: Path) -> list[float]:
    return [work_left(job, work) for job in jobs]


def missing_parts(dataset: Dataset, settings: Settings, work: Path) -> list[int]:
    cache, pixels = _cache(dataset, settings, work)
    return cache.missing(pixels)


def _fill(dataset: Dataset, settings: Settings, work: Path, rows: list[int], forecast_for: int) -> None:
    keep_freed_memory()
    cache, pixels = _cache(dataset, settings, work)
    cache.fill(pixels, rows, forecast_for)


def _index(dataset: Dataset, settings: Settings, work: Path) -> dict[str, Any]:
    cache, pixels = _cache(dataset, settings, work)
    return {"format": FORMAT, "cache": cache.key, "images": cache.fill(pixels)}


def _cache(dataset: Dataset, settings: Settings, work: Path) -> tuple[Any, np.ndarray]:
    return open_cache(settings, select_device(settings.precision), work), dataset.pixels(
        IMAGE_SIZE, settings.keep_aspect
    )


def _run_same_code(job: Job, work: Path, code: str, cores: int) -> Finished:
    if not job.dataset.folder.is_dir():
        raise FedDGError(f"a worker cannot see {job.dataset.folder}: all must share it, at that path")
    if code_hash(job.settings) != code:
        raise FedDGError("a worker has other code than this checkout: update it, and start it again")
    return run_job(job, work, cores)
