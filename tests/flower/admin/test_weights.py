"""Pretrained weights for a site without internet."""

import os
import sys

import pytest

from feddg.flower.admin.doctor import OWNER, examine
from feddg.flower.admin.weights import candidate_settings, is_at_hand, needed_weights
from feddg.flower.launch import listening
from feddg.pretrained.hub import from_hub, weights_digest, weights_file
from tests.flower.admin.support import flower, write_study
from tests.support import TINY_ENCODER, shell

SIGLIP = "google/siglip2-base-patch16-224"


def test_the_default_needs_the_weights_of_all_its_families():
    assert needed_weights(candidate_settings(None, with_gpu=False)) == [SIGLIP, "microsoft/resnet-18"]
    assert "timm/convnext_tiny.fb_in22k" in needed_weights(candidate_settings(None, with_gpu=True))


def test_saved_weights_are_all_that_a_site_needs(tmp_path, capsys, encoder, monkeypatch):
    server, a, _ = write_study(tmp_path / "study", experiment="frozen_siglip2", settings=TINY_ENCODER)
    before = weights_digest(encoder)
    assert encoder in flower(capsys, "weights", a, "--out", tmp_path / "carried", "--allow", encoder)
    with listening(server) as link:
        assert link.versions.terms
        monkeypatch.setenv("FEDDG_WEIGHTS", str(tmp_path / "empty"))
        (missing,) = [each for each in examine(a, [encoder]) if each.check == "weights"]
        assert missing.failed
        assert "feddg flower weights" in missing.advice[OWNER]
        monkeypatch.setenv("FEDDG_WEIGHTS", str(tmp_path / "carried"))
        assert not [each for each in examine(a, [encoder]) if each.failed and each.check != "disk"]
    assert weights_file(encoder).is_relative_to(tmp_path / "carried")
    assert weights_digest(encoder) == before


@pytest.mark.slow
def test_siglips_tokenizer_travels_with_its_weights(tmp_path, capsys):
    if not is_at_hand(SIGLIP):
        pytest.skip("SigLIP 2 is not on this machine")
    _, a, _ = write_study(tmp_path / "study", experiment="zero_shot_siglip2", settings={})
    flower(capsys, "weights", a, "--out", tmp_path / "carried")
    words = "a picture of a naevus."
    code = (
        "from feddg.pretrained.hub import from_hub;"
        f"print(from_hub('AutoTokenizer', {SIGLIP!r})({words!r}).input_ids,"
        f"from_hub('AutoConfig', {SIGLIP!r}).model_type)"
    )
    offline = {"FEDDG_WEIGHTS": str(tmp_path / "carried"), "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no")}
    output = shell(sys.executable, "-c", code, env=os.environ | offline)
    assert f"{from_hub('AutoTokenizer', SIGLIP)(words).input_ids} siglip" in output
    (tmp_path / "carried" / SIGLIP / "model.safetensors").unlink()
