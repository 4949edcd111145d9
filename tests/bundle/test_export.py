"""`feddg export`: the file alone, under onnxruntime, gives what the bundle gives."""

import json
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import feddg
from feddg.bundle.export import export, to_squares
from feddg.core.ledger import check_replaceable
from feddg.data.images.decode import to_square
from tests.patches import picture, write_sites
from tests.support import ENCODER, ROOT, TINY, TINY_ENSEMBLE, TINY_PARTS, command, settings_for, shell

SIZES = [(32, 32), (20, 90), (301, 233), (1, 1), (47, 500), (640, 7)]
RUNNER = """
import json, sys
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession(open(sys.argv[1], "rb").read())
names = [output.name for output in session.get_outputs()]
found = [dict(zip(names, session.run(None, {"images": each}))) for each in np.load(sys.argv[2]).values()]
assert "torch" not in sys.modules and "feddg" not in sys.modules
outputs = {name: np.concatenate([each[name] for each in found]).tolist() for name in names}
json.dump(outputs | session.get_modelmeta().custom_metadata_map, open(sys.argv[3], "w"))
"""
MODELS = {
    "ensemble": ("ensemble", TINY_ENSEMBLE),
    "padded": (
        "fedavg",
        TINY | {"keep_aspect": True, "local_steps": 20, "augment": {"crop": 1, "jitter": 0, "grayscale": 0}},
    ),
    "frozen": ("frozen_dinov2", TINY_PARTS),
    "encoder": ("frozen_siglip2", {"encoder.models": [ENCODER], "precision": "fp32"}),
}


@pytest.mark.parametrize("keep_aspect", [False, True])
def test_resizing_is_pillows_bit_for_bit(keep_aspect):
    random = np.random.default_rng(0)
    for height, width in [*SIZES, *random.integers(2, 300, (30, 2))]:
        pixels, size = random.integers(0, 256, (height, width, 3), np.uint8), int(random.choice([16, 33, 224]))
        ours = to_squares(torch.from_numpy(pixels)[None], size, keep_aspect)[0].permute(1, 2, 0)
        assert np.array_equal(ours, to_square(Image.fromarray(pixels), size, keep_aspect)), (height, width, size)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_file_alone_gives_the_bundles_answers_without_torch(name, encoder, tmp_path, capsys):
    experiment, settings = MODELS[name]
    feddg.run(write_sites(tmp_path / "data"), tmp_path / "out", experiment=experiment, settings=settings)
    # A run applies a temperature only where it helps, which it need not here.
    stored = json.loads((described := tmp_path / "out/model/model.json").read_text())
    described.write_text(json.dumps(stored | {"calibration": stored["calibration"] | {"temperature": 4}}))
    file = tmp_path / "model.onnx"
    assert command(capsys, "export", tmp_path / "out", "--out", file)[0] == 0
    check_replaceable(file)
    assert str(ROOT).encode() not in file.read_bytes() and sys.prefix.encode() not in file.read_bytes()
    pictures = [picture(seed, seed % 2, 3) for seed in range(6)]
    batches = [np.stack([each.resize((width, height)) for each in pictures[:2]]) for height, width in SIZES]
    batches += [np.stack(pictures), np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)]
    np.savez(tmp_path / "images.npz", *batches)
    paths = [tmp_path / f"{number}.png" for number in range(sum(map(len, batches)))]
    for path, pixels in zip(paths, (pixels for batch in batches for pixels in batch), strict=True):
        Image.fromarray(pixels).save(path)
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    shell(sys.executable, "-I", "-c", RUNNER, file, tmp_path / "images.npz", tmp_path / "found.json", env=quiet)
    found, bundle = json.loads((tmp_path / "found.json").read_text()), feddg.load_bundle(tmp_path / "out")
    expected = bundle.predict(paths)
    assert json.loads(found["classes"]) == bundle.classes
    assert json.loads(found["calibration"])["temperature"] == 4
    # The cache rounds parts to float16.
    tolerance = 1e-3 if "parts.encoder" in settings else 1e-4
    assert found["probabilities"] == pytest.approx(bundle.probabilities(paths), abs=tolerance)
    assert np.ptp(found["probabilities"], axis=0).max() > 10 * tolerance
    assert [bundle.classes[label] for label in found["label"]] == [each.label for each in expected]
    assert found["unfamiliar"] == [each.unfamiliar for each in expected]
    assert set(found["unfamiliar"]) == {False, True}


def test_what_cannot_be_exported_gets_a_message(tmp_path, capsys, monkeypatch):
    model, mine = ROOT / "tests/stored/1/model", tmp_path / "mine.onnx"
    mine.write_bytes(b"another program's")
    assert "did not write" in command(capsys, "export", model, "--out", mine)[0]
    assert "must name a .onnx file" in command(capsys, "export", model, "--out", tmp_path / "model.pt")[0]
    with pytest.raises(feddg.FedDGError, match="cannot be exported: it reads SAM's masks"):
        export(SimpleNamespace(settings=settings_for("fedavg_ccnet", TINY_PARTS)), tmp_path / "new.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install 'feddg[onnx]'" in command(capsys, "export", model, "--out", tmp_path / "new.onnx")[0]
    assert [path.name for path in tmp_path.iterdir()] == ["mine.onnx"]
