"""How much work a run has left, in training images."""

from pathlib import Path

from feddg.federation.batches import round_images
from feddg.federation.checkpoint import committed_progress
from feddg.federation.rounds import make_schedule
from feddg.methods.base import TRAIN, VALIDATE, kind_of
from feddg.models.inference import SCORING_WORK
from feddg.pipeline.job import Job


def work_left(job: Job, work: Path) -> float:
    store = job.store(work)
    return 0 if store.is_done() else work_of(job, len(committed_progress(store.unfinished).get("curve", [])))


def work_of(job: Job, rounds_done: int = 0) -> float:
    settings, clients = job.settings, job.clients.values()
    training = sum(round_images(len(rows["train"]), settings) for rows in clients)
    validation = SCORING_WORK * sum(len(rows["validation"]) for rows in clients)
    total = held_out = SCORING_WORK * len(job.held_out_rows)
    for each in make_schedule(settings.make_methods(), settings)[rounds_done:]:
        kinds, share = list(map(kind_of, each.exchanges)), 1 if each.everyone else settings.clients.share
        total += kinds.count(TRAIN) * each.effort * share * training + kinds.count(VALIDATE) * validation
        total += held_out * (settings.oracle and each.is_scored)
    return total
