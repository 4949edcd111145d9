"""Spreads runs and the parts cache over workers. Whatever depends on the hardware is decided on a worker."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from feddg.config import Settings
from feddg.data.dataset import Dataset
from feddg.data.prepare import prepare_data
from feddg.data.split import make_split
from feddg.device import keep_freed_memory, select_device
from feddg.errors import FedDGError
from feddg.params import Params
from feddg.parts.cache import FORMAT, PartsCache
from feddg.parts.options import IMAGE_SIZE
from feddg.pipeline.code import code_hash
from feddg.pipeline.job import Finished, Job, run_job
from feddg.pipeline.plan import data_needs, plan_tasks
from feddg.pipeline.workers import Workers, describe_failure
from feddg.progress import progress, say

# Each share loads the frozen models anew.
_MOST_IMAGES_IN_A_SHARE = 512


@contextmanager
def grid_jobs(params: Params, work: Path) -> Iterator[list[Job]]:
    """The jobs that `dvc repro` would run. Their pixel stores lie in `work` meanwhile, where workers can read them."""
    tasks = plan_tasks(params)
    work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=work) as scratch:
        Path(scratch).chmod(work.stat().st_mode)
        datasets = {
            name: prepare_data(name, Path(scratch, name), work, **data_needs(params, tasks, name))
            for name in dict.fromkeys(task.dataset for task in tasks)
        }
        splits = {
            (name, options): make_split(datasets[name], options)
            for name, options in {(task.dataset, task.settings.split) for task in tasks}
        }
        yield [job for t in tasks for job in t.jobs(datasets[t.dataset], splits[t.dataset, t.settings.split])]


def fill_grid(jobs: Sequence[Job], work: Path, workers: Workers) -> None:
    for job in one_per_cache(jobs):
        fill_parts(job.dataset, job.settings, work, workers)
    run_jobs(jobs, work, workers)


def one_per_cache(jobs: Sequence[Job]) -> list[Job]:
    with_parts = [job for job in jobs if job.settings.parts]
    return list({(job.dataset.name, job.settings.parts, job.settings.precision): job for job in with_parts}.values())


def run_jobs(jobs: Sequence[Job], work: Path, workers: Workers) -> list[Finished]:
    """A run that fails does not stop the others. All failures are named at the end."""
    finished: dict[int, Finished] = {}
    failures = []
    outcomes = workers.each(_run_same_code, [(job, work, code_hash(job.settings)) for job in jobs])
    for position, outcome in progress(outcomes, "runs", total=len(jobs), unit="run", disable=len(jobs) == 1):
        if isinstance(outcome, Exception):
            label, cause = jobs[position].label, describe_failure(outcome)
            failures.append(cause if cause.startswith(label) else f"{label}: {cause}")
            if len(finished) + len(failures) < len(jobs):
                say(f"{label} failed. The other runs go on.")
        else:
            finished[position] = outcome
    if failures:
        raise FedDGError("\n  - ".join([f"{len(failures)} of {len(jobs)} runs failed:", *failures]))
    return [finished[position] for position in range(len(jobs))]


def fill_parts(dataset: Dataset, settings: Settings, work: Path, workers: Workers) -> dict[str, Any]:
    """Compute what the cache lacks, and return the index of the data set's entries."""
    where = dataset, settings, work
    if workers.executor:
        (rows,) = workers.all(missing_parts, [where])
        size = min(_MOST_IMAGES_IN_A_SHARE, len(rows) // workers.count + 1)
        workers.all(_fill, [(*where, rows[start : start + size]) for start in range(0, len(rows), size)])
    return workers.all(_fill, [(*where, None)])[0]


def missing_parts(dataset: Dataset, settings: Settings, work: Path) -> list[int]:
    return _cache(settings, work).missing(dataset.pixels(IMAGE_SIZE))


def _fill(dataset: Dataset, settings: Settings, work: Path, rows: list[int] | None) -> dict[str, Any]:
    keep_freed_memory()
    cache = _cache(settings, work)
    return {"format": FORMAT, "cache": cache.key, "images": cache.fill(dataset.pixels(IMAGE_SIZE), rows)}


def _cache(settings: Settings, work: Path) -> PartsCache:
    assert settings.parts is not None
    return PartsCache(settings.parts, select_device(settings.precision), work)


def _run_same_code(job: Job, work: Path, code: str) -> Finished:
    if not job.dataset.folder.is_dir():
        raise FedDGError(f"a worker cannot see {job.dataset.folder}: all must share it, at that path")
    if code_hash(job.settings) != code:
        raise FedDGError("a worker has other code than this checkout: update it, and start it again")
    return run_job(job, work)
