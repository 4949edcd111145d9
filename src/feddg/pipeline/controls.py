"""What a federated run is compared with: each source site training alone, and all their images in one place."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from feddg.config import Settings
from feddg.errors import FedDGError
from feddg.federation.options import ClientOptions
from feddg.methods.base import method_type
from feddg.pipeline.grid import run_jobs
from feddg.pipeline.job import Finished, Job, run_job
from feddg.pipeline.workers import Workers
from feddg.progress import say

_POOLED = None


def with_controls(jobs: Sequence[Job], runs: Sequence[Finished], work: Path, workers: Workers) -> list[Finished]:
    """`runs` are those of `jobs`. Each that left a domain out gains `controls` in its result."""
    wanted = [_control_jobs(job) for job in jobs]
    distinct = {control.store(work).key: control for each in wanted for control in each.values()}
    if left := sum(not control.is_done(work) for control in distinct.values()):
        say(f"Controls: {left} more runs, of each site alone and of the sources pooled. --no-controls leaves them out.")
    try:
        finished = dict(zip(distinct, run_jobs(list(distinct.values()), work, workers), strict=True))
    except FedDGError as error:
        say(f"The report will lack some controls. {error}")
        finished = {key: run_job(control, work) for key, control in distinct.items() if control.is_done(work)}
    joined = []
    for job, run, controls in zip(jobs, runs, wanted, strict=True):
        keys = {site: control.store(work).key for site, control in controls.items()}
        results = {site: finished[key].result for site, key in keys.items() if key in finished}
        joined.append(replace(run, result=run.result | {"controls": _scored(job, results)}) if results else run)
    return joined


def _control_jobs(job: Job) -> dict[str | None, Job]:
    """With one source, federating, pooling and training alone are the same."""
    if job.held_out is None or len(job.sources) < 2 or job.settings.clients.alone:
        return {}
    alone = replace(job, experiment=f"{job.experiment} alone", settings=_for_one_client(job.settings, alone=True))
    controls: dict[str | None, Job] = {
        site: alone.only_on(site) for site in job.sources if job.split[site]["validation"]
    }
    if not job.settings.clients.pooled:
        pooled = replace(
            job, experiment=f"{job.experiment} pooled", settings=_for_one_client(job.settings, pooled=True)
        )
        controls[_POOLED] = pooled.only_on(*job.sources)
    return controls


def _for_one_client(settings: Settings, *, alone: bool = False, pooled: bool = False) -> Settings:
    return settings.model_copy(
        update={
            "aggregator": "fedavg" if _needs_peers(settings.aggregator) else settings.aggregator,
            "components": tuple(name for name in settings.components if not _needs_peers(name)),
            "clients": ClientOptions(alone=alone, pooled=pooled),
            "oracle": False,
        }
    )


def _needs_peers(method: str) -> bool:
    kind = method_type(method)
    return kind.federated_only or any(map(_needs_peers, kind.requires))


def _scored(job: Job, results: dict[str | None, dict[str, Any]]) -> dict[str, Any]:
    scored = {site: result["elsewhere"][job.held_out] for site, result in results.items()}
    without = [name for name in (job.settings.aggregator, *job.settings.components) if _needs_peers(name)]
    return {"pooled": scored.pop(_POOLED, None), "alone": scored, "without": without}
