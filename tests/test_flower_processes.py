"""Flower's own processes on loopback. test_flower_gateway.py has those that concern who may connect.

Each message starts a process, so only the test of restarts has a second round.
"""

import csv
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from safetensors.torch import load_file

import feddg
from feddg.data.ingest import ingest
from feddg.data.scan import scan_folder
from feddg.flower import launch
from feddg.flower.credentials import site_folder
from tests import quick_flower
from tests.support import TINY, TINY_PARTS, flags, same_bits, shell, train
from tests.test_every_method import METHODS
from tests.test_flower import arrange

pytestmark = pytest.mark.slow

ONE_ROUND = TINY | {"rounds": 1}


@contextmanager
def quick_nodes():
    """SuperNodes that this process starts run under quick_flower.py. Those of `feddg flower try` do not."""
    running = launch._running

    def quickly(command, *more):
        shim = [sys.executable, quick_flower.__file__] if command[0] == "flower-supernode" else []
        return running([*shim, *command], *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_RETRY_SECONDS", 1)
        patch.setattr(launch, "_running", quickly)
        yield


def processes(*words):
    return [
        each
        for each in psutil.process_iter(["cmdline"])
        if all(word in " ".join(each.info["cmdline"] or ()) for word in words)
    ]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def copy_sites(drawn, folder, *sites):
    for site in sites:
        shutil.copytree(drawn / site, folder / site)
    return folder


@contextmanager
def two_sites(folder, drawn, experiment, settings):
    """Connected, and ready to train a final model. It yields the command that runs the server."""
    address = f"127.0.0.1:{launch.free_port()}"
    study = arrange(
        folder / "study",
        drawn,
        experiment,
        settings,
        server=address,
        sites=("flat", "neon"),
        held_out=[],
        final=True,
        timeout=300,
    )
    stop = threading.Event()
    with quick_nodes(), ThreadPoolExecutor() as nodes:
        try:
            for own in (site_folder(folder / "study", site) for site in study.sites):
                nodes.submit(launch.stay_connected, own, stop, own / "log")
            yield ["feddg", "flower", "server", folder / "study/server", "--out", folder / "out"]
        finally:
            stop.set()


def in_process(folder, drawn, experiment, settings):
    dataset = ingest(
        "two", scan_folder(copy_sites(drawn, folder / "two", "flat", "neon")), [32, 224], folder / "dataset"
    )
    return train(dataset, folder, experiment, base=settings, held_out=None)[1]


def test_flower_try_leaves_a_site_out_as_feddg_run_does_and_stops_cleanly(drawn, tmp_path):
    data = copy_sites(drawn, tmp_path / "data", "flat", "neon", "outline")
    shell(
        "feddg",
        "flower",
        "try",
        data,
        "--out",
        tmp_path / "a",
        "--experiment",
        "mcsad",
        "--held-out",
        "neon",
        *flags(ONE_ROUND),
    )
    assert not processes(str(tmp_path))
    feddg.run(data, tmp_path / "b", experiment="mcsad", held_out="neon", settings=ONE_ROUND)
    assert same_bits(*(load_file(tmp_path / out / "models/without-neon/weights.safetensors") for out in "ab"))
    (ours,), (theirs,) = (csv.DictReader((tmp_path / out / "results.csv").read_text().splitlines()) for out in "ab")
    assert ours | {"record": ""} == theirs | {"record": ""}
    assert (tmp_path / "a/index.html").is_file()


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [
        ("control_cells", TINY_PARTS | {"rounds": 1}),
        ("frozen_dinov2", TINY_PARTS | {"options.ridge": {"penalties": [0.1], "scales": [8]}}),
    ],
    ids=["ccnet", "frozen_dinov2"],
)
def test_flower_trains_the_in_process_model(drawn, encoder, tmp_path, experiment, settings):
    with two_sites(tmp_path, drawn, experiment, settings) as server:
        shell(*server)
    assert same_bits(
        load_file(tmp_path / "out/model/weights.safetensors"), in_process(tmp_path, drawn, experiment, settings)
    )


def test_flower_scaffold_survives_a_restarted_server_and_a_killed_site(drawn, tmp_path):
    neon = site_folder(tmp_path / "study", "neon")
    with two_sites(tmp_path, drawn, *METHODS["scaffold"]) as server:
        with subprocess.Popen(server) as first:
            try:
                wait_for(lambda: list(tmp_path.glob("out/.work/checkpoints/*/index.json")))
            finally:
                first.terminate()
        asked = (neon / "log").read_text().count("Receiving")
        with subprocess.Popen(server, stderr=subprocess.PIPE, text=True) as second:
            try:
                # The first message is the greeting, and the second is round 2's.
                wait_for(lambda: (neon / "log").read_text().count("Receiving") >= asked + 2)
                os.killpg(processes("flower-supernode", str(neon))[0].pid, signal.SIGKILL)
                log = second.communicate(timeout=600)[1]
            finally:
                second.terminate()
    assert second.returncode == 0, log
    assert "The site neon" in log
    assert "in round 2" in log
    assert same_bits(
        load_file(tmp_path / "out/model/weights.safetensors"), in_process(tmp_path, drawn, *METHODS["scaffold"])
    )
