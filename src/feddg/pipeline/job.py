"""One run: train on the source domains and then, with training over, score the held-out one."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from feddg.config import Settings
from feddg.data.dataset import Dataset
from feddg.data.examples import Examples
from feddg.data.split import Split, scored_rows
from feddg.device import Device, keep_freed_memory, select_device
from feddg.errors import FedDGError
from feddg.federation.checkpoint import Checkpoint
from feddg.federation.client import Site
from feddg.federation.partition import partition
from feddg.federation.rounds import Weights, train_rounds
from feddg.federation.runtime import InProcess
from feddg.files import building, digest, read_json, write_file, write_json
from feddg.message import Message
from feddg.models.base import Backbone
from feddg.models.inference import predict_logits
from feddg.parts.cache import frozen_weights
from feddg.pipeline.code import code_hash
from feddg.pipeline.inputs import Inputs
from feddg.pipeline.provenance import describe_run, versions
from feddg.seeds import derive_seed
from feddg.weights.hub import weights_digest

RESULT = "result.json"
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Job:
    experiment: str
    settings: Settings
    dataset: Dataset
    split: Split
    # None trains on every domain.
    held_out: str | None
    seed: int
    keep_weights: bool = False
    # The profile's note, such as that its setting is reduced.
    caveat: str = ""

    @property
    def label(self) -> str:
        domains = "all domains" if self.held_out is None else f"without {self.held_out}"
        return f"{self.experiment}, {self.dataset.name}, {domains}, seed {self.seed}"

    def key(self, device: Device) -> str:
        """Of all that the result depends on. Experiments that differ only in name share their runs."""
        own = [self.held_out, self.seed, self.keep_weights, self.dataset.digest, self.split]
        return digest(own, settings_key(self.settings), device.precision)[:24]

    def is_done(self, work: Path) -> bool:
        return (work / "runs" / self.key(select_device(self.settings.precision))).exists()


@dataclass(frozen=True)
class Finished:
    # Predictions, curves and provenance: a record without its metrics.
    result: dict[str, Any]
    # Holds the figures, and the selected weights if they were kept.
    folder: Path

    @property
    def figures(self) -> list[Path]:
        return sorted(self.folder.glob("*.webp"))


def run_job(job: Job, work: Path) -> Finished:
    """Reuse the finished run in `work`, go on from its checkpoint, or start it."""
    device = select_device(job.settings.precision)
    key = job.key(device)
    folder, unfinished = work / "runs" / key, work / "checkpoints" / key
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(unfinished.with_suffix(".lock")):
        if not folder.exists():
            try:
                _run(job, device, work, unfinished, folder)
            except FedDGError as error:
                raise FedDGError(f"{job.label}: {error}") from error
        shutil.rmtree(unfinished, ignore_errors=True)
    dataset = job.dataset
    named = {"experiment": job.experiment, "dataset": dataset.name, "caveat": job.caveat}
    flawed = {"skipped": dataset.skipped, "truncated": dataset.truncated}
    return Finished(named | read_json(folder / RESULT) | flawed, folder)


def settings_key(settings: Settings) -> str:
    """Of the settings, and of the pretrained weights, code and libraries that they bring in."""
    weights = settings.backbone_type.weights(settings.backbone_options)
    weights += frozen_weights(settings.parts) if settings.parts else []
    return digest(settings.hash(), settings.oracle, list(map(weights_digest, weights)), code_hash(settings), versions())


def initial_model(settings: Settings, classes: int, parts_width: int, seed: int) -> Backbone:
    torch.manual_seed(derive_seed(seed, "initial weights"))
    return settings.make_model(classes, parts_width)


def _run(job: Job, device: Device, work: Path, unfinished: Path, folder: Path) -> None:
    keep_freed_memory()
    settings = job.settings
    inputs = Inputs(job.dataset, settings, device, work)
    parts_width = inputs.parts_width
    model = initial_model(settings, len(job.dataset.classes), parts_width, job.seed).to(device.where)
    rows = [] if job.held_out is None else scored_rows(job.split, job.held_out, settings.split)
    target = inputs.examples(rows, parts=bool(model.regions))
    predict = partial(_predict, model, target, device)

    def oracle(weights: Weights) -> float:
        return float(100 * (target.labels == predict(weights)).mean())

    sources = {domain: parts for domain, parts in job.split.items() if domain != job.held_out}
    sites = _sites(job, sources, inputs, model, device)
    checkpoint = Checkpoint(unfinished, str(device.where))
    trained = train_rounds(
        {name: tensor.clone() for name, tensor in model.state_dict().items()},
        settings.make_methods(),
        InProcess(sites, checkpoint),
        settings,
        checkpoint,
        job.seed,
        job.label,
        oracle if settings.oracle and rows else None,
    )
    selected = predict(trained.selected)
    last = selected if trained.selected_round == len(trained.curve) else predict(trained.last)
    result = describe_run(settings, trained, model, device) | {
        "held_out": job.held_out,
        "seed": job.seed,
        "data": job.dataset.digest[:12],
        "classes": job.dataset.classes,
        "sources": list(sources),
        "clients": len(sites),
        "parts_width": parts_width,
        "predictions": {"labels": target.labels.tolist(), "selected": selected, "last": last},
    }
    with building(folder) as fresh:
        write_json(fresh / RESULT, result)
        model.load_state_dict(trained.selected)
        # The middle image of each quarter, which is of another class each time since rows are sorted by class.
        shown = [rows[(2 * quarter + 1) * len(rows) // 8] for quarter in range(4 if rows else 0)]
        for name, figure in (inputs.figures(model, shown) if shown else {}).items():
            figure.save(fresh / f"{name}.webp", quality=85)
        if job.keep_weights:
            write_file(fresh / WEIGHTS, Message(trained.selected).to_bytes())


def _sites(job: Job, sources: Split, inputs: Inputs, model: Backbone, device: Device) -> list[Site]:
    settings, classes = job.settings, len(job.dataset.classes)
    clients = partition(sources, job.dataset.labels, settings.clients, job.seed)
    for name, kind in settings.method_types.items():
        if kind.federated_only and len(clients) == 1:
            raise FedDGError(f"{name} needs several clients, and one source domain gives one: set clients.per_domain")
    return [
        Site(
            name,
            inputs.examples(rows["train"]),
            inputs.examples(rows["validation"], parts=bool(model.regions)),
            model,
            classes,
            settings.make_methods,
            settings,
            device,
            job.seed,
        )
        for name, rows in clients.items()
    ]


def _predict(model: Backbone, examples: Examples, device: Device, weights: Weights) -> list[int]:
    model.load_state_dict(weights)
    return predict_logits(model, examples, device).argmax(dim=1).tolist() if len(examples) else []
