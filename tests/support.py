"""What several test files share."""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

from feddg import cli, load_bundle
from feddg.compute.device import select_device
from feddg.compute.workers import Workers
from feddg.core.text import file_safe
from feddg.data.batches import Batch
from feddg.data.split import make_split
from feddg.methods.base import method_type
from feddg.methods.message import Message
from feddg.models.tiny_cnn import TinyCNN
from feddg.records.fit import WEIGHTS
from feddg.records.record import Record
from feddg.records.series import group_records
from feddg.records.store import read_records
from feddg.records.upgrade import upgraded
from feddg.settings.params import nested, read_params
from feddg.settings.resolve import resolve
from feddg.study.job import Job, run_job
from feddg.study.local import LocalSites
from feddg.study.sites import Request

ROOT = Path(__file__).parents[1]
# An untrained encoder that conftest.py writes.
ENCODER = "timm/test_vit.r160_in1k"
TINY = {
    "backbone": "tiny_cnn",
    "image_size": 32,
    "rounds": 2,
    "local_steps": 2,
    "batch_size": 6,
    "precision": "fp32",
    "optimizer.lr": 0.02,
    "options.csac.private_effort": 1,
    "options.i2adr.teacher_effort": 1,
    "options.l2aot": {"critic_effort": 1, "width": 4},
    "options.ddaig": {"warmup": 1, "width": 4},
}
TINY_PARTS = {
    "parts.variant": "fast",
    "parts.encoder": ENCODER,
    "rounds": 2,
    "local_steps": 1,
    "batch_size": 2,
    "precision": "fp32",
    "oracle": False,
}
TINY_ENCODER = {"encoder.models": ENCODER, "rounds": 1, "local_steps": 1, "batch_size": 4, "precision": "fp32"}
TINY_ENSEMBLE = TINY_ENCODER | {"options.ensemble": {"network": "tiny", "size": 32}, "rounds": 2}
PRESETS = read_params()


def settings_for(experiment, base=TINY, changes=None):
    return resolve([*PRESETS.layers(experiment, "", None), nested(base | (changes or {}))])


def role_of(method):
    """The settings that turn it on."""
    kind = method_type(method)
    role = {"aggregator": method} if kind.aggregates else {"components": [method]}
    return role | ({"clients.pooled": True} if kind.pooled_only else {})


def tiny_default(families=None):
    """params.yaml's values, with tiny models in the default."""
    values = yaml.safe_load((ROOT / "params.yaml").read_bytes())
    recipes = values["recipes"]
    recipes["small"] |= nested(TINY | {"rounds": 1, "local_steps": 1})
    recipes["encoder"]["encoder"]["models"] = [ENCODER]
    recipes["ensemble"] |= {"rounds": 3, "local_steps": 1, "batch_size": 4}
    recipes["ensemble"]["options"]["ensemble"] = {"network": "tiny"}
    return values | {"families": list(families or values["families"])}


def job_for(dataset, experiment="fedavg", changes=None, *, base=TINY, held_out="painted", seed=0):
    settings = settings_for(experiment, base, changes)
    sources, unseen = tuple(site for site in dataset.domains if site != held_out), (held_out,) if held_out else ()
    split = make_split(dataset, settings.split)
    return Job(experiment, settings, sources, unseen, seed, True, True, dataset=dataset, split=split)


def result_of(fit):
    """A fold's record, or the facts of a model of all sites, as a dict."""
    return fit.record.as_dict() if fit.held_out else fit.facts.model_dump(mode="json", exclude_unset=True)


def stored_records(folder):
    """The records in a folder, as dicts."""
    return [record.as_dict() for record in read_records(folder)]


def typed(record):
    """A record that a test has put together as a dict."""
    return record if isinstance(record, Record) else Record.model_validate(upgraded(record))


def grouped(records, current=None):
    return group_records(map(typed, records), current or {})


def sites_of(dataset, work):
    return LocalSites(dataset, work, Workers())


def request_of(job):
    return Request(**{field.name: getattr(job, field.name) for field in fields(Request)})


def train(dataset, work, *arguments, **keywords):
    """The result and the selected weights."""
    done = run_job(job_for(dataset, *arguments, **keywords), work)
    return result_of(done), load_file(done.folder / WEIGHTS)


def assert_bundle_gives_record(out, record, data, tolerance=1e-4):
    """The fold's bundle, loaded afresh, gives the recorded predictions and scores. Returns it, with the predictions."""
    bundle = load_bundle(out / f"models/without-{file_safe(record['held_out'])}")
    with (out / f"predictions/{typed(record).name}.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    paths = [data / row["path"] for row in rows]
    recorded = np.array([[float(row[f"p({name})"]) for name in record["classes"]] for row in rows])
    np.testing.assert_allclose(bundle.probabilities(paths), recorded, atol=tolerance)
    scores = bundle.evaluate(data / record["held_out"])
    for key in ("accuracy", "balanced_accuracy", "confusion"):
        assert scores[key] == record["selected"][key], key
    return bundle, paths, recorded


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def timeless(curve):
    return [{key: value for key, value in point.items() if key != "seconds"} for point in curve]


def fake_client(model=None, *, heads=3, classes=4, seed=0):
    """As much of a client as a method's hooks use."""
    torch.manual_seed(seed)
    model = model or TinyCNN(None, classes)
    message = Message(meta={"heads": [f"site {number}" for number in range(heads)]})
    message.put("heads", {"weight": torch.randn(heads, classes, 32), "bias": torch.randn(heads, classes)})
    random = np.random.default_rng(seed)
    return SimpleNamespace(
        name="site 0",
        model=model,
        message=message,
        reply=Message(),
        state=Message(),
        phase="main",
        device=SimpleNamespace(autocast=select_device("fp32").autocast, where=torch.device("cpu")),
        random=lambda purpose: random,
    )


def random_batch(labels=(0, 1, 1, 2, 0, 2), size=32):
    return Batch(torch.rand(len(labels), 3, size, size), torch.tensor(labels))


def write_images(root, names, size=12):
    """A different picture under each name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(list(name.encode()))
        Image.fromarray(random.integers(0, 256, (size, size, 3), np.uint8)).save(root / name)
    return root


def write_untrained(folder, name):
    """A timm architecture's random weights, as FEDDG_WEIGHTS holds them."""
    import timm

    torch.manual_seed(0)
    (folder / name).mkdir(parents=True, exist_ok=True)
    save_file(timm.create_model(name.removeprefix("timm/")).state_dict(), folder / name / "model.safetensors")
    return name


def site_names(domains=("north", "south"), classes=("cat", "dog"), count=3):
    return [f"{domain}/{label}/{number}.png" for domain in domains for label in classes for number in range(count)]


def flags(settings):
    return [part for key, value in settings.items() for part in ("-S", f"{key}={json.dumps(value)}")]


def command(capsys, *arguments):
    """Run `feddg` in this process. Its status, or its one message, and its standard output."""
    capsys.readouterr()
    before, sys.argv = sys.argv, ["feddg", *map(str, arguments)]
    try:
        cli.main()
    except SystemExit as ended:
        return ended.code, capsys.readouterr().out
    finally:
        sys.argv = before


def shell(*arguments, cwd=None, env=None):
    done = subprocess.run(list(map(str, arguments)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def copy_source(folder, *more):
    for name in ("src", *more):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "cache", "tmp"))
    return folder
