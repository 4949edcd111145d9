"""What must hold for every method, on a tiny backbone."""

import shutil

import numpy as np
import pytest

from feddg.data.dataset import Dataset
from feddg.data.ingest import ingest
from feddg.data.scan import scan_folder
from feddg.errors import FedDGError
from feddg.federation import runtime
from feddg.plugins import plugin_names
from tests.support import TINY, TINY_PARTS, same_bits, settings_for, site_names, timeless, train, write_images

SPECIAL = {
    "distill": ("distill", TINY_PARTS | {"parts.regions": "cells", "rounds": 1}),
    "ridge": ("frozen_dinov2", TINY_PARTS),
    "ga": ("ga", TINY | {"rounds": 3}),
    "csac": ("csac", TINY),
    "scaffold": ("fedavg", TINY | {"aggregator": "scaffold"}),
    "fedavg": ("fedavg", TINY),
}
# These two only carry messages for other methods.
CARRIERS = ("heads", "styles")
METHODS = {
    name: SPECIAL.get(name, ("fedavg", TINY | {"components": [name]}))
    for name in plugin_names("feddg.methods", "METHOD")
    if name not in CARRIERS
}
ON_TINY = [name for name in METHODS if name not in ("distill", "ridge")]


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def work(tmp_path_factory, encoder):
    """Shared, so that each method's reference run happens once."""
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def other_target(dataset, tmp_path_factory):
    """The same sources, with noise for the held-out images."""
    folder = shutil.copytree(dataset.folder, tmp_path_factory.mktemp("other") / "sites")
    rows = [row for row, item in enumerate(dataset.items) if item.domain == "painted"]
    for size in (32, 224):
        store = np.memmap(folder / f"pixels-{size}.uint8", np.uint8, "r+", shape=dataset.pixels(size).shape)
        store[rows] = np.random.default_rng(0).integers(0, 256, store[rows].shape)
        store.flush()
    return Dataset(folder)


def run(name, dataset, work, changes=None, **keywords):
    experiment, base = METHODS[name]
    return train(dataset, work, experiment, changes, base=base, **keywords)


@pytest.mark.parametrize("name", METHODS)
def test_the_held_out_images_change_no_bit(name, dataset, other_target, work, tmp_path):
    result, weights = run(name, dataset, work)
    other, other_weights = run(name, other_target, tmp_path, {"oracle": True})
    assert same_bits(weights, other_weights)
    assert result["selected_round"] == other["selected_round"]
    assert other["curve"][-1]["held_out"] >= 0


@pytest.mark.parametrize("name", METHODS)
def test_a_run_killed_in_its_last_round_resumes_to_the_same_bits(name, dataset, work, tmp_path, monkeypatch):
    result, weights = run(name, dataset, work)
    respond, rounds = runtime.respond, []

    def dying(site, state, message):
        rounds.append(message.meta["round"])
        if rounds.count(len(result["curve"])) == 3 and "killed" not in rounds:
            rounds.append("killed")
            raise Killed
        return respond(site, state, message)

    monkeypatch.setattr(runtime, "respond", dying)
    with pytest.raises(Killed):
        run(name, dataset, tmp_path)
    resumed, resumed_weights = run(name, dataset, tmp_path)
    assert set(rounds[rounds.index("killed") + 1 :]) == {len(result["curve"])}
    assert same_bits(weights, resumed_weights)
    assert timeless(resumed["curve"]) == timeless(result["curve"])
    assert not list((tmp_path / "checkpoints").glob("*/*"))


@pytest.mark.parametrize("name", [name for name in ON_TINY if name != "fedavg"])
def test_no_method_is_fedavg_in_disguise(name, dataset, work):
    plain = run("fedavg", dataset, work, {"rounds": METHODS[name][1]["rounds"]})[0]
    assert run(name, dataset, work)[0]["curve"][-1]["source_loss"] != plain["curve"][-1]["source_loss"]


@pytest.fixture(scope="module")
def two_sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    images = write_images(folder / "images", site_names(("a", "b", "painted"), count=35))
    return ingest("many", scan_folder(images), [16, 224], folder / "dataset")


@pytest.mark.parametrize("name", [*ON_TINY, "ridge"])
def test_two_sources_as_a_hundred_skewed_clients(name, two_sources, work):
    clients = {"clients": {"per_domain": 50, "share": 0.05, "label_skew": 0.5, "mixing": 0.2}}
    size = {"options.ridge": {"penalties": [1], "scales": [8]}} if name == "ridge" else {"image_size": 16}
    result, weights = run(name, two_sources, work, clients | size | {"rounds": 2, "local_steps": 1})
    assert result["clients"] == 100
    assert result["curve"][-1].get("steps", 5) == 5
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize("name", ["ga", "copa", "ccst", "elcfs"])
def test_a_federated_method_refuses_one_pooled_client(name):
    with pytest.raises(FedDGError, match="needs several clients"):
        settings_for(*METHODS[name], {"clients.pooled": True})
