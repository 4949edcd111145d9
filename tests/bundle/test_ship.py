"""`feddg run`, its bundles, and the commands and API that use them."""

import csv
import io
import json
import shutil
import sys
from importlib import metadata

import pytest
from PIL import Image

import feddg
from feddg.study.fit import commit
from tests.support import ENCODER, ROOT, TINY, TINY_ENSEMBLE, TINY_PARTS, command, flags, site_names, write_images

pytestmark = pytest.mark.slow

BACKBONES = {
    "mcsad": TINY,
    "copa": TINY,
    "stablefdg": TINY,
    "frozen_dinov2": TINY_PARTS,
    "frozen_siglip2": {"encoder.models": [ENCODER], "encoder.views": 1, "keep_aspect": True},
    "lora_siglip2": {"encoder.models": [ENCODER], "rounds": 1, "local_steps": 1},
    "ensemble": TINY_ENSEMBLE,
    "control_cells": TINY_PARTS | {"rounds": 1},
    "distill": TINY_PARTS | {"rounds": 1, "parts.regions": "cells", "clients.share": 0.3},
}


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def out(drawn, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    feddg.run(drawn, folder, experiment="fedavg", settings=TINY)
    return folder


def test_run_writes_results_a_report_and_models(out):
    results = rows((out / "results.csv").read_text())
    assert [row["held_out"] for row in results] == ["flat", "neon", "outline", "painted"]
    first = {key: results[0][key] for key in ("experiment", "dataset", "seed", "n_test", "rounds", "image_size")}
    assert list(first.values()) == ["fedavg", "sites", "0", "15", "2", "32"]
    assert 'alt="gradcam of fedavg"' in (out / "review.html").read_text()
    assert "Trained on: flat, neon, outline, painted" in (out / "model/README.md").read_text()
    assert len(list(out.glob("models/without-*/weights.safetensors"))) == 4


@pytest.mark.parametrize(
    "experiment",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("control_cells", "distill", "lora_siglip2")))
        for name in BACKBONES
    ],
)
def test_a_bundle_gives_its_records_result_on_the_held_out_images(experiment, drawn, encoder, tmp_path, capsys):
    options = ["--experiment", experiment, "--held-out", "neon", *flags(BACKBONES[experiment])]
    status, printed = command(capsys, "run", drawn, "--out", tmp_path, *options)
    assert (status, "All runs on sites" in printed) == (0, True)
    (record,) = (json.loads(path.read_text()) for path in tmp_path.glob("records/*"))
    model = shutil.move(tmp_path / "models/without-neon", tmp_path / "moved")
    shutil.rmtree(tmp_path / ".work")
    scores = json.loads(command(capsys, "evaluate", model, drawn / "neon", "--json")[1])
    assert (scores["accuracy"], scores["confusion"]) == (
        record["selected"]["accuracy"],
        record["selected"]["confusion"],
    )
    predicted = rows(command(capsys, "predict", model, drawn / "neon/car")[1])
    assert [sum(row["label"] == name for row in predicted) for name in record["classes"]] == scores["confusion"][0]
    assert command(capsys, "explain", model, drawn / "neon/car/00.bmp", "--out", tmp_path / "figure.png")[0] == 0
    assert Image.open(tmp_path / "figure.png").width > 190


def test_predictions_keep_the_order_given_in_every_format(out, drawn, tmp_path, capsys):
    images = [drawn / "neon/fish/01.bmp", drawn / "flat/car/00.bmp"]
    predictions = feddg.load_bundle(out).predict(images)
    assert [each.path for each in predictions] == list(map(str, images))
    assert all(0.2 <= each.confidence <= 1 for each in predictions)
    assert command(capsys, "predict", out, *images, "--out", tmp_path / "labels.json")[0] == 0
    assert [row["label"] for row in json.loads((tmp_path / "labels.json").read_text())] == [
        p.label for p in predictions
    ]


def test_skipped_images_are_in_the_record(tmp_path, capsys):
    data = write_images(tmp_path / "data", site_names())
    (data / "north/cat/empty.jpg").touch()
    arguments = ["run", data, "--out", tmp_path / "out", "--experiment", "fedavg", "--held-out", "south", *flags(TINY)]
    assert "north/cat/empty.jpg: the file is empty" in command(capsys, *arguments)[0]
    assert command(capsys, *arguments, "--skip-unreadable")[0] == 0
    assert json.loads(next(tmp_path.glob("out/records/*")).read_text())["skipped"] == ["an image"]
    assert "north/cat/empty.jpg" in (tmp_path / "out/warnings.txt").read_text()


def test_each_mistake_gets_one_message(out, drawn, tmp_path, capsys):
    write_images(tmp_path, ["taken/model/mine.png"])
    damaged = shutil.copytree(out / "model", tmp_path / "damaged")
    (damaged / "weights.safetensors").write_bytes(b"half")
    newer = shutil.copytree(out / "model", tmp_path / "newer")
    (newer / "model.json").write_text('{"format": 99}')
    quick = ["--experiment", "fedavg", *flags(TINY)]
    mistakes = {
        "does not exist": ["run", tmp_path / "nowhere", "--out", tmp_path / "a", *quick],
        "did you mean 'mcsad'": ["run", drawn, "--out", tmp_path / "a", "--experiment", "mscad"],
        "did you mean 'neon'": ["run", drawn, "--out", tmp_path / "a", "--held-out", "Neon", *quick],
        "write key=value": ["run", drawn, "--out", tmp_path / "a", "-S", "rounds"],
        "two domains or more": ["run", drawn / "neon", "--out", tmp_path / "a", *quick],
        "lies inside the data": ["run", drawn, "--out", drawn / "out", *quick],
        "feddg did not write": ["run", drawn, "--out", tmp_path / "taken", *quick],
        "no folder with a model.json": ["predict", tmp_path / "a", drawn],
        "is damaged": ["predict", damaged, drawn],
        "from a newer feddg": ["predict", newer, drawn],
        "no class 'cat'": ["evaluate", out, write_images(tmp_path / "pets", site_names()), "--labelled"],
    }
    for cause, arguments in mistakes.items():
        assert cause in command(capsys, *arguments)[0]
    assert not (tmp_path / "a").exists()


def test_the_documented_example_of_a_new_method(drawn, tmp_path, monkeypatch):
    source = (ROOT / "plugins/smoothing.py").read_text()
    assert source.partition('"""\n\n')[2] in (ROOT / "docs/guides/compare.md").read_text()
    monkeypatch.syspath_prepend(ROOT / "plugins")

    def first_loss(amount):
        mine = {"components": ["smoothing:LabelSmoothing"], "options.smoothing:LabelSmoothing.amount": amount}
        settings = TINY | (mine if amount is not None else {})
        (record,) = feddg.run(drawn, tmp_path, experiment="fedavg", settings=settings, held_out="neon", name="smooth")
        return record["curve"][0]["first_losses"][0]

    assert first_loss(None) == pytest.approx(first_loss(0)) != first_loss(0.5)
    monkeypatch.setitem(sys.modules, "smoothing", None)
    assert feddg.load_bundle(tmp_path).classes[0] == "car"


def test_an_option_of_one_value_is_not_given_twice(drawn, tmp_path, capsys):
    message, _ = command(capsys, "run", drawn, "--out", tmp_path / "a", "--out", tmp_path / "b")
    assert message == "error: --out takes one value, and is given 2 times"


def test_a_second_method_shows_beside_the_first_at_once(drawn, tmp_path, capsys):
    for name in ("fedavg", "dsu"):
        printed = command(
            capsys, "run", drawn, "--out", tmp_path, "--experiment", name, "--held-out", "neon", *flags(TINY)
        )[1]
    assert [line.split()[0] for line in printed.splitlines() if line.startswith(("fedavg ", "dsu "))] == [
        "dsu",
        "fedavg",
    ]


def test_a_copy_of_the_source_without_git_or_an_installation_finishes_its_run(monkeypatch):
    def not_installed(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr("feddg.study.fit._git", lambda *_: "")
    monkeypatch.setattr(metadata, "version", not_installed)
    assert commit.__wrapped__() == "a copy of the source"
