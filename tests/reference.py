"""A short fp32 run of every method and backbone, summed up in a few numbers that a refactor must not move.

After a change that is meant to move them: `python -m tests.reference [CASE ...]`, and read the difference.
"""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from feddg.data.builtin.demo import draw_demo
from feddg.data.ingest import ingest
from feddg.data.listing.files import scan_folder
from feddg.methods import METHODS
from feddg.study import fit
from feddg.study.job import run_job
from tests.support import ENCODER, TINY, TINY_ENCODER, TINY_PARTS, job_for, role_of, write_untrained

FILE = Path(__file__).with_name("reference.json")
# Of the change in the weights, relative to its length; and of each loss, relative if it is above 1.
TOLERANCE = 0.01
_DIRECTIONS = 16

_TINY = TINY | {"optimizer.lr": 0.01}
_ONE_HEAD = {"shrinks": [10], "pulls": [0], "penalties": [0.01], "scales": [8]}
_ASCENT = {"options.csa.eta": 100}
# Lion's step is a sign, which rounding flips, so it is checked on the tiny backbone alone.
_PARTS = TINY_PARTS | {"parts.regions": "cells", "optimizer.name": "sgd", "optimizer.lr": 1e-4, "clients.share": 0.3}

# A method's options are raised where a few steps at its defaults would hardly show it.
_OPTIONS = {
    "advstyle": {"options.advstyle.eta": 100},
    # The drawn classes are even.
    "balanced": {"clients.per_domain": 2, "clients.label_skew": 0.3},
    "cdrm": {"options.cdrm.weight": 100},
    "clip": {"options.clip.length": 0.2},
    "csa": _ASCENT,
    "fediir": {"options.fediir.weight": 1},
    "ddaig": {"options.ddaig": {"warmup": 0, "width": 4}},
    "fact": {"options.fact": {"ramp": 0, "temperature": 0.1}},
    "fedbn": {"rounds": 3, "local_steps": 10, "optimizer.lr": 0.1},
    "fedprox": {"options.fedprox.mu": 20},
    "ga": {"local_steps": 20, "options.ga.step": 1, "optimizer.lr": 0.05},
    "i2adr": {"options.i2adr": {"teacher_effort": 1, "probability": 1, "diversity_weight": 10}},
    "kl": {"options.kl.weight": 100},
    "scaffold": {"rounds": 3, "clients.share": 0.7},
}
_OWN_CASE = ("distill", "fedavg", "heads", "ridge", "styles", "weighted_ridge", "ridge_fedavg", "teacher")
# One has noise that no seed fixes, and one changes no weight. The last two start an untrained network's head from
# features that barely vary, which magnifies rounding.
NO_CASE = ("private_means", "zero_shot", "heads_fedavg", "survey")

# Case -> experiment, settings
CASES = {
    name: ("fedavg", _TINY | _OPTIONS.get(name, {}) | role_of(name))
    for name in METHODS.entries
    if name not in _OWN_CASE + NO_CASE
} | {
    "fedavg": ("fedavg", _TINY),
    "mcsad": ("mcsad", _TINY | _ASCENT),
    "mcsad_released": ("mcsad_released", _TINY | _ASCENT),
    "pooled": ("fedavg_pooled", _TINY),
    "translated": ("deepall", _TINY),
    "lion": ("fedavg", _TINY | {"optimizer.name": "lion", "optimizer.lr": 1e-3, "rounds": 1}),
    "frozen_batch_norm": ("fedavg", _TINY | {"freeze_batch_norm": True}),
    "ridge": ("frozen_dinov2", TINY_PARTS | {"options.ridge": {"penalties": [0.1], "scales": [8]}}),
    "weighted_ridge": ("frozen_siglip2", TINY_ENCODER | {"options.weighted_ridge": _ONE_HEAD}),
    "ridge_fedavg": (
        "lora_siglip2",
        TINY_ENCODER | {"options.ridge_fedavg": _ONE_HEAD, "optimizer.name": "sgd", "optimizer.lr": 0.5},
    ),
    "teacher": ("student_siglip2", TINY_ENCODER | _TINY | {"options.teacher": _ONE_HEAD}),
    "ccnet": ("fedavg_ccnet", _PARTS),
    "am_ccnet": ("am_ccnet", _PARTS | {"options.am.probability": 1}),
    "distill": ("distill", _PARTS | {"rounds": 1}),
    "resnet18": ("fedavg", _TINY | {"backbone": "resnet18", "freeze_batch_norm": True, "optimizer.lr": 1e-4}),
}


def grainy_sites(folder):
    """On flat colour, rounding would decide the order of a feature map's values."""
    random = np.random.RandomState(0)
    for file in sorted(draw_demo(folder / "sites", per_class=3).rglob("*.bmp")):
        grain = Image.fromarray(random.randint(256, size=(56, 56, 3), dtype=np.uint8))
        Image.blend(Image.open(file).reduce(4), grain, 0.25).save(file)
    return ingest("sites", scan_folder(folder / "sites"), [32, 224], folder / "dataset")


def well_conditioned():
    """Rounding can flip a ReLU, and LayerNorm magnifies it in a constant state: each as much as a weak method does."""
    layer_norm = functional.layer_norm
    return mock.patch.multiple(
        functional, relu=functional.silu, layer_norm=lambda *arguments: layer_norm(*arguments[:4], eps=0.01)
    )


def summary(dataset, work, experiment, settings):
    """The losses, and the change in the weights along fixed random directions."""
    seen, train_rounds = {}, fit.train_rounds

    def watched(initial, *arguments, **keywords):
        seen["initial"] = {name: tensor.clone() for name, tensor in initial.items()}
        seen["trained"] = train_rounds(initial, *arguments, **keywords)
        return seen["trained"]

    with mock.patch.object(fit, "train_rounds", watched), well_conditioned():
        run_job(job_for(dataset, experiment, base=settings), work)
    initial, trained = seen["initial"], seen["trained"]
    # BatchNorm's statistics move far more than the weights, and would hide them. The validation loss checks them.
    names = sorted(name for name in initial if "running_" not in name and initial[name].is_floating_point())
    change = torch.cat([(trained.last[name] - initial[name]).flatten() for name in names]).cpu().numpy()
    random = np.random.RandomState(0)
    signed = change * (2 * random.randint(2, size=len(change), dtype=np.int8) - 1)
    return {
        "losses": [loss for point in trained.curve for loss in (point.loss, point.source_loss) if loss is not None],
        "weights": np.bincount(random.randint(_DIRECTIONS, size=len(change), dtype=np.int8), signed).tolist(),
    }


def distance(found, expected):
    if len(found["losses"]) != len(expected["losses"]):
        return np.inf
    weights = np.linalg.norm(np.subtract(found["weights"], expected["weights"])) / np.linalg.norm(expected["weights"])
    losses = abs(np.subtract(found["losses"], expected["losses"])) / np.maximum(expected["losses"], 1)
    return np.max([weights, *losses])


def update(cases):
    torch.set_num_threads(1)
    reference = json.loads(FILE.read_text()) if FILE.exists() else {}
    with TemporaryDirectory() as name:
        os.environ["FEDDG_WEIGHTS"], scratch = name, Path(name)
        os.environ["FEDDG_CACHE"] = name
        write_untrained(scratch, ENCODER)
        dataset = grainy_sites(scratch)
        for case in cases:
            found = summary(dataset, scratch, *CASES[case])
            print(case, f"moved by {distance(found, reference[case]):.1e}" if case in reference else "is new")
            reference[case] = {kind: [float(f"{each:.6g}") for each in values] for kind, values in found.items()}
    lines = [f" {json.dumps(case)}: {json.dumps(reference[case])}" for case in sorted(reference.keys() & CASES.keys())]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    update(sys.argv[1:] or CASES)
