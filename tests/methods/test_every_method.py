"""What must hold for every method, on a tiny backbone."""

import pytest
from safetensors.torch import load_file

from feddg import methods
from feddg.data.ingest import ingest
from feddg.data.listing.files import scan_folder
from feddg.errors import FedDGError
from feddg.federation import runtime
from feddg.records.fit import WEIGHTS
from feddg.study.conformance import check_job
from feddg.study.job import run_job
from tests.support import (
    TINY,
    TINY_ENCODER,
    TINY_ENSEMBLE,
    TINY_PARTS,
    job_for,
    result_of,
    role_of,
    same_bits,
    settings_for,
    site_names,
    timeless,
    train,
    write_images,
)

SPECIAL = {
    "distill": ("distill", TINY_PARTS | {"parts.regions": "cells", "rounds": 1}),
    "ridge": ("frozen_dinov2", TINY_PARTS),
    "ga": ("ga", TINY | {"rounds": 3}),
    "csac": ("csac", TINY),
    "weighted_ridge": ("frozen_siglip2", TINY_ENCODER),
    "ridge_fedavg": ("lora_mcsad_siglip2", TINY_ENCODER),
    "private_means": ("private_siglip2", TINY_ENCODER),
    "heads_fedavg": ("ensemble", TINY_ENSEMBLE | {"components": []}),
    "survey": ("ensemble", TINY_ENSEMBLE),
    "teacher": ("student_siglip2", TINY_ENCODER | TINY),
}
# Two only carry messages for other methods, and one trains nothing.
CARRIERS = ("heads", "styles", "zero_shot")
METHODS = {
    name: SPECIAL.get(name, ("fedavg", TINY | role_of(name)))
    for name in methods.METHODS.entries
    if name not in CARRIERS
}
FEDERATED = [name for name, (_, settings) in METHODS.items() if "clients.pooled" not in settings]
ON_TINY = [name for name, (_, settings) in METHODS.items() if settings.get("backbone") == "tiny_cnn"]


@pytest.fixture(scope="module")
def work(tmp_path_factory, encoder):
    """Shared, so that each method's reference run happens once."""
    return tmp_path_factory.mktemp("work")


def run(name, dataset, work, changes=None, **keywords):
    experiment, base = METHODS[name]
    return train(dataset, work, experiment, changes, base=base, **keywords)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name == "distill" else ()) for name in METHODS]
)
def test_it_is_deterministic_resumes_and_is_blind_to_the_held_out_images(name, dataset, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("feddg.privacy.noise.secret_key", lambda: bytes(32))
    experiment, base = METHODS[name]
    check_job(job_for(dataset, experiment, base=base), tmp_path)


def test_a_run_killed_in_its_last_round_repeats_only_that_round(dataset, work, tmp_path, monkeypatch):
    result, weights = run("scaffold", dataset, work)
    respond, rounds = runtime.respond, []

    def dying(site, state, message):
        rounds.append(message.meta["round"])
        if rounds.count(2) == 3 and "killed" not in rounds:
            rounds.append("killed")
            raise KeyboardInterrupt
        return respond(site, state, message)

    monkeypatch.setattr(runtime, "respond", dying)
    with pytest.raises(KeyboardInterrupt):
        run("scaffold", dataset, tmp_path)
    resumed, resumed_weights = run("scaffold", dataset, tmp_path)
    assert set(rounds[rounds.index("killed") + 1 :]) == {2}
    assert same_bits(weights, resumed_weights)
    assert timeless(resumed["curve"]) == timeless(result["curve"])
    assert not list((tmp_path / "checkpoints").glob("*/*"))


@pytest.mark.parametrize("name", [name for name in ON_TINY if name in FEDERATED])
def test_clients_in_forked_processes_give_the_same_bits(name, dataset, work, tmp_path):
    result, weights = run(name, dataset, work)
    experiment, base = METHODS[name]
    forked = run_job(job_for(dataset, experiment, base=base), tmp_path, cores=2)
    assert same_bits(weights, load_file(forked.folder / WEIGHTS))
    assert timeless(result_of(forked)["curve"]) == timeless(result["curve"])


@pytest.fixture(scope="module")
def two_sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    images = write_images(folder / "images", site_names(("a", "b", "painted"), count=35))
    return ingest("many", scan_folder(images), [16, 224], folder / "dataset")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(name for name in ON_TINY if name in FEDERATED), "ridge", "weighted_ridge"])
def test_two_sources_as_a_hundred_skewed_clients(name, two_sources, work):
    clients = {"clients": {"per_domain": 50, "share": 0.05, "label_skew": 0.5, "mixing": 0.2}}
    size = {"options.ridge": {"penalties": [1], "scales": [8]}} if name == "ridge" else {}
    size |= {"image_size": 16} if name in ON_TINY else {}
    result, weights = run(name, two_sources, work, clients | size | {"rounds": 2, "local_steps": 1})
    assert result["clients"] == 100
    assert result["curve"][-1].get("steps", 5) == 5
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize("name", ["ga", "copa", "ccst", "elcfs"])
def test_a_federated_method_refuses_one_pooled_client(name):
    with pytest.raises(FedDGError, match="needs several clients"):
        settings_for(*METHODS[name], {"clients.pooled": True})
