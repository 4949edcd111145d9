"""A whole round at 224 px, ours beside the plain one: loading, training, averaging and validation."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import resnet18

from benchmarks.data import SOURCES, pacs_slice
from benchmarks.measure import Figures, Process, comparison, matrix_gflops, seconds_of
from benchmarks.plain import plain_round
from feddg.config import resolve
from feddg.data.dataset import Dataset
from feddg.data.ingest import ingest
from feddg.data.scan import scan_folder
from feddg.data.split import SplitOptions, make_split
from feddg.device import Device, select_device
from feddg.params import nested, read_params
from feddg.pipeline.job import Job, run_job
from feddg.weights.resnet import resnet18_weights


def compare_rounds(
    experiment: str, devices: Sequence[Device], per_class: int, repeats: int, scratch: Path
) -> dict[Device, Figures]:
    images = pacs_slice(scratch / "images", per_class)
    dataset = ingest("slice", scan_folder(images), [224], scratch / "dataset")
    trained_on = sum(len(sides["train"]) for sides in make_split(dataset, SplitOptions()).values())
    with ExitStack() as stack:
        plain = stack.enter_context(Process())
        ours = {device: stack.enter_context(Process()) for device in devices}
        for _ in range(repeats):
            for device, process in ours.items():
                seconds = process.call(our_round, dataset, experiment, {"precision": device.precision})
                process.rates.append(trained_on / seconds)
            plain.rates.append(trained_on / plain.call(_plain_round, images, experiment))
    figures = {device: comparison(ours[device], plain, device) | {"images": trained_on} for device in devices}
    for device, each in figures.items() if experiment == "fedavg" else ():
        rate = matrix_gflops(device)
        each |= {"matrix_gflops": rate, "share_of_matrix_rate": each["ours"] * _gflop_per_image() / rate}
    return figures


def our_round(dataset: Dataset, experiment: str, changes: Mapping[str, Any]) -> float:
    """Seconds. They also cover building the model and writing its checkpoint, which the baseline is spared."""
    settings = resolve([*read_params().layers(experiment, "pacs", None), nested({"rounds": 1, **changes})])
    job = Job(experiment, settings, dataset, make_split(dataset, settings.split), None, 0)
    with TemporaryDirectory(dir=dataset.folder.parent) as work:
        return seconds_of(lambda: run_job(job, Path(work)))


def _plain_round(images: Path, experiment: str) -> float:
    model = resnet18(num_classes=7)
    model.load_state_dict(model.state_dict() | resnet18_weights())
    model.to(select_device("fp32").where)
    return seconds_of(lambda: plain_round(model, [images / domain for domain in SOURCES], mcsad=experiment == "mcsad"))


def _gflop_per_image() -> float:
    """Of direct convolutions: a training step, and the quarter of a validation pass that goes with it."""
    with torch.device("meta"):
        model, images = resnet18(num_classes=7), torch.empty(4, 3, 224, 224)
        with FlopCounterMode(display=False) as counter:
            model(images).sum().backward()
            model(images[:1])
    return counter.get_total_flops() / 4e9
