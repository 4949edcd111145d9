"""Which settings reach an experiment, and which are refused where they would be ignored."""

import pytest

from feddg.errors import FedDGError
from feddg.settings.experiments import experiment_layers, family_layers
from feddg.settings.params import merged, read_params
from tests.support import PRESETS, ROOT


def edited(folder, old, new):
    (file := folder / "params.yaml").write_text((ROOT / "params.yaml").read_text().replace(old, new, 1))
    return read_params(file)


def test_a_setting_at_the_top_reaches_a_profile_and_not_feddg_run(tmp_path):
    params = edited(tmp_path, "\nrounds: null", "\nrounds: 3")
    assert merged(params.layers("fedavg", "pacs", "paper"))["rounds"] == 3
    assert merged(experiment_layers(params, "fedavg", "pacs"))["rounds"] == 40


def test_no_experiment_may_take_the_defaults_name(tmp_path):
    with pytest.raises(FedDGError, match="rename it"):
        edited(tmp_path, "\nexperiments:\n", "\nexperiments:\n  auto: {recipe: mcsad}\n")


def test_the_default_refuses_options_that_none_of_its_models_has():
    assert family_layers(PRESETS, {"options": {"survey": {"turn": False}}}, "")
    with pytest.raises(FedDGError, match=r"options\.ridge: name an --experiment"):
        family_layers(PRESETS, {"options": {"ridge": {"balanced": True}}}, "")
