"""What fits cost: in training images, and in minutes that are counted from arithmetic, the same on any machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from feddg.data.batches import Batch
from feddg.federation.batches import round_images
from feddg.federation.checkpoint import committed_progress
from feddg.federation.rounds import make_schedule
from feddg.methods.base import TRAIN, VALIDATE, kind_of, overrides
from feddg.models.inference import SCORING_WORK
from feddg.pretrained.hub import parameter_count
from feddg.settings.resolve import Settings
from feddg.study.job import Job


@dataclass(frozen=True)
class Load:
    """All that a fit's cost depends on."""

    settings: Settings
    # Each client's numbers of images to train on and to validate on.
    clients: Sequence[tuple[int, int]]
    # The images that it is scored on, and those of all the sites.
    scored: int
    images: int

    @classmethod
    def of(cls, job: Job) -> "Load":
        clients = [(len(rows["train"]), len(rows["validation"])) for rows in job.clients.values()]
        return cls(job.settings, clients, len(job.unseen_rows), len(job.dataset.items))


def work_left(job: Job, work: Path) -> float:
    store = job.store(work)
    return 0 if store.is_done() else work_of(job, len(committed_progress(store.unfinished).get("curve", [])))


def work_of(job: Job, rounds_done: int = 0) -> float:
    return _work(Load.of(job), rounds_done)


def _work(load: Load, rounds_done: int = 0) -> float:
    settings = load.settings
    training = sum(round_images(images, settings) for images, _ in load.clients)
    validation = SCORING_WORK * sum(images for _, images in load.clients)
    total = held_out = SCORING_WORK * load.scored
    if settings.is_ensemble and not rounds_done:
        # Its network's head starts from a pass over the training images.
        total += SCORING_WORK * sum(images for images, _ in load.clients)
    for each in make_schedule(settings.make_methods(), settings)[rounds_done:]:
        kinds, share = list(map(kind_of, each.exchanges)), 1 if each.everyone else settings.clients.share
        total += kinds.count(TRAIN) * each.effort * share * training + kinds.count(VALIDATE) * validation
        total += held_out * (settings.oracle and each.is_scored)
    return total


# Two cores without bf16, on which SigLIP 2 takes a third of a second for an image.
_FLOPS_A_MINUTE = 60 * 110e9
# Every encoder counts as a ViT of this shape.
_TOKENS, _BLOCKS = 197, 12
# Against a forward pass: a training step, and one whose method replaces the plain pass.
_STEP, _OWN_STEP = 3, 8
# What an ensemble spends on each image besides its network, as measured: loading, shrinking, shifting and its heads.
_ENSEMBLE_EXTRA = 0.35e9


def minutes_of(jobs: Sequence[Job]) -> float:
    return minutes_of_loads(list(map(Load.of, jobs)))


def minutes_of_loads(loads: Sequence[Load]) -> float:
    """Return the minutes that the fits take if nothing is cached. Shared features are paid for once."""
    passes = {
        (model, view, load.settings.keep_aspect): load.images * _encoder_flops(model)
        for load in loads
        if load.settings.frozen
        for model in load.settings.frozen.weights
        for view in range(load.settings.frozen.passes)
    }
    training = sum(_work(load) * _step_flops(load.settings) for load in loads)
    return (sum(passes.values()) + training) / _FLOPS_A_MINUTE


def feature_minutes(settings: Settings, images: int) -> float:
    """Return the minutes that the frozen features of so many images take."""
    passes = settings.frozen.passes if settings.frozen else 0
    return images * passes * sum(map(_encoder_flops, settings.frozen_models)) / _FLOPS_A_MINUTE


def _step_flops(settings: Settings) -> float:
    passes = _OWN_STEP if any(overrides(kind, "forward") for kind in settings.method_types.values()) else _STEP
    if settings.encoder and settings.encoder.last_blocks:
        return passes * _encoder_flops(settings.frozen_models[0]) * settings.encoder.last_blocks / _BLOCKS
    if not settings.image_size or settings.parts:
        return 0
    if settings.is_ensemble:
        options = settings.backbone_options
        network = Settings(backbone=options.backbone, image_size=options.size).model_dump_json()
        return passes * _forward_flops(network) + _ENSEMBLE_EXTRA
    return passes * _forward_flops(settings.model_dump_json(include={"backbone", "image_size", "options"}))


@cache
def _encoder_flops(model: str) -> float:
    return 2 * _TOKENS * parameter_count(model)


@cache
def _forward_flops(described: str) -> float:
    settings = Settings.model_validate_json(described)
    model = settings.make_model(2, 0, pretrained=False).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(Batch(torch.zeros(1, 3, settings.image_size, settings.image_size), torch.zeros(1)))
    return counter.get_total_flops()
