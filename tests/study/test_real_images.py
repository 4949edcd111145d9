"""The plain default command on real images: every model that it leaves is the one that it reported."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import feddg
from checks.real_images import pacs_listing, pacs_slice
from feddg.errors import FedDGError
from tests.support import assert_bundle_gives_record, command

# A bundle runs in bf16 where the processor has it, and an ONNX file always in float32.
TOLERANCE = 0.05


def onnx_probabilities(bundle, file, paths):
    bundle.export(file)
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    images = (np.asarray(Image.open(path).convert("RGB"))[None] for path in paths)
    return np.concatenate([session.run(["probabilities"], {"images": image})[0] for image in images])


@pytest.mark.slow
@pytest.mark.usefixtures("pacs")
def test_every_bundle_and_its_onnx_file_give_what_was_recorded(tmp_path, capsys):
    data, out = pacs_slice(tmp_path / "data", 4), tmp_path / "out"
    for folder in (data / "photo", *data.glob("*/[eg]*")):
        shutil.rmtree(folder, ignore_errors=True)
    assert command(capsys, "run", data, "--out", out)[0] == 0
    records = [json.loads(file.read_text()) for file in out.glob("records/*.json")]
    assert len(records) == 3
    assert {each["choice"]["chosen"] for each in records} <= {"frozen_depths", "ensemble"}
    for record in records:
        bundle, paths, recorded = assert_bundle_gives_record(out, record, data, TOLERANCE)
        found = onnx_probabilities(bundle, tmp_path / "model.onnx", paths)
        np.testing.assert_allclose(found, recorded, atol=TOLERANCE)
    final, paths = feddg.load_bundle(out), sorted(data.glob("*/*/*"))
    probabilities = final.probabilities(paths)
    found = onnx_probabilities(final, tmp_path / "model.onnx", paths[::3])
    np.testing.assert_allclose(found, probabilities[::3], atol=TOLERANCE)
    called = probabilities[:, final.classes.index("dog")] >= final.operating_point(0.9, "dog").threshold
    is_dog = np.array([path.parent.name == "dog" for path in paths])
    assert called[is_dog].mean() >= 0.9 and called[~is_dog].mean() <= 0.1


def test_ci_fails_where_it_cannot_get_its_real_images(monkeypatch):
    def refuse(*_):
        raise FedDGError("cannot download pacs")

    monkeypatch.setattr("checks.real_images.obtain", refuse)
    monkeypatch.delenv("FEDDG_DATA", raising=False)
    monkeypatch.delenv("CI", raising=False)
    assert pacs_listing() is None
    monkeypatch.setenv("CI", "true")
    with pytest.raises(FedDGError, match="cannot download"):
        pacs_listing()
