"""The choice among families of models that compete."""

import shutil
from dataclasses import replace

import pytest
import yaml

import feddg
from feddg.data.ingest import ingest
from feddg.data.listing.files import scan_folder
from feddg.settings.params import nested
from feddg.settings.resolve import Settings
from feddg.study.conformance import _with_other_target
from feddg.study.cost import minutes_of
from feddg.study.default import select as choosing
from feddg.study.spec import Candidate, Study
from tests.support import (
    ENCODER,
    PRESETS,
    TINY,
    TINY_ENCODER,
    assert_bundle_gives_record,
    command,
    job_for,
    site_names,
    sites_of,
    tiny_default,
    write_images,
)

pytestmark = pytest.mark.usefixtures("encoder")


@pytest.fixture(scope="module")
def families(dataset, encoder):
    return {
        "frozen_siglip2": job_for(dataset, "frozen_siglip2", base=TINY_ENCODER, held_out=None),
        "small_fedavg": job_for(dataset, "small_fedavg", {"rounds": 1}, held_out=None),
    }


@pytest.fixture(scope="module")
def params(tmp_path_factory):
    values = tiny_default(["small_fedavg", "frozen_siglip2"])
    (file := tmp_path_factory.mktemp("params") / "params.yaml").write_text(yaml.safe_dump(values))
    return file


def choices(families, dataset, folds, minutes, work):
    selection = choosing.Families([Candidate(name, job.settings) for name, job in families.items()], minutes)
    chosen = selection.choose(Study("auto", selection, folds), sites_of(dataset, work))
    return {fold: own.facts["choice"] for fold, own in chosen.items()}


def test_a_folds_choice_is_blind_to_its_held_out_site(families, dataset, tmp_path):
    frozen = {"frozen_siglip2": families["frozen_siglip2"]}
    other = _with_other_target(replace(frozen["frozen_siglip2"], unseen=("painted",)), tmp_path / "other").dataset
    folds = ["painted", other.domains[0]]
    before, after = choices(frozen, dataset, folds, 1, tmp_path / "a"), choices(frozen, other, folds, 1, tmp_path / "b")
    assert after["painted"] == before["painted"]
    assert after[folds[1]].tried != before[folds[1]].tried
    # Each fold leaves three sources out, and one of those fits is the same for both.
    assert len(list(tmp_path.glob("b/runs/*"))) == 5


def test_the_budget_and_a_good_enough_score_each_stop_the_search(families, dataset, tmp_path, monkeypatch):
    def skipped(minutes):
        return {
            each.experiment: each.why
            for each in choices(families, dataset, ["painted"], minutes, tmp_path)["painted"].skipped
        }

    assert skipped(0) == {"small_fedavg": "the budget ends before it"}
    monkeypatch.setattr(choosing, "_ENOUGH", 1)
    assert skipped(10) == {"small_fedavg": "frozen_siglip2 had reached 1"}


def test_cost_counts_shared_features_once_and_steps_each_time(families):
    frozen, small = families.values()
    assert minutes_of([frozen, frozen]) == minutes_of([frozen]) > 0
    assert minutes_of([small, small]) == 2 * minutes_of([small]) > 0


def test_the_default_ships_the_family_that_its_rule_chose(drawn, params, tmp_path):
    records = feddg.run(drawn, tmp_path, params=params, held_out="painted", final=True, controls=True)
    (record,) = records
    scores = {trial["experiment"]: trial["score"] for trial in record["choice"]["tried"]}
    assert record["experiment"] == "auto"
    assert set(scores) == {"small_fedavg", "frozen_siglip2"}
    assert scores[record["choice"]["chosen"]] == max(scores.values())
    assert (record["settings"]["backbone"] == "probe") == (record["choice"]["chosen"] == "frozen_siglip2")
    assert "left out in turn" in record["choice"]["rule"]
    assert {"before", "unlabelled", "labelled"} <= set(record["adapted"])
    assert "What was tried" in (tmp_path / "index.html").read_text()
    assert len(feddg.load_bundle(tmp_path).predict(drawn / "painted")) == 15


@pytest.mark.parametrize("order", [1, -1])
def test_each_bundle_is_the_model_that_was_scored(order, drawn, params, tmp_path):
    """In one order or the other, some fold chooses a family that was not the last tried."""
    values = yaml.safe_load(params.read_bytes())
    (tmp_path / "params.yaml").write_text(yaml.safe_dump(values | {"families": values["families"][::order]}))
    records = feddg.run(drawn, tmp_path / "out", params=tmp_path / "params.yaml", controls=False)
    for record in records:
        assert_bundle_gives_record(tmp_path / "out", record, drawn)


def test_a_site_too_small_to_validate_on_does_not_stop_the_default(params, tmp_path, capsys):
    data = write_images(tmp_path / "data", [*site_names(), *site_names(["tiny"], count=1)], 32)
    assert command(capsys, "check", data)[0] == 0
    records = feddg.run(data, tmp_path / "out", params=params, controls=False)
    assert [record["held_out"] for record in records] == ["north", "south", "tiny"]
    assert "one source site left out" in records[0]["choice"]["rule"]
    shutil.rmtree(data / "south")
    status, printed = command(capsys, "check", data)
    assert status and "leaving north out leaves nothing to validate on" in printed
    with pytest.raises(feddg.FedDGError, match="leaving north out leaves nothing to validate on"):
        feddg.run(data, tmp_path / "out", params=params)


def test_a_private_runs_settings_do_not_follow_the_counts(tmp_path):
    data = write_images(tmp_path, [*site_names(classes=["well"], count=9), *site_names(classes=["ill"], count=2)])
    dataset = ingest("uneven", scan_folder(data), [], tmp_path / "ingested")
    sites, layers = sites_of(dataset, tmp_path), [*PRESETS.layers("fedavg", "", None), nested(TINY)]
    private = nested({"privacy.epsilon": 2, "freeze_batch_norm": True})
    chosen = [Candidate.of("fedavg", each).for_fold(sites, None) for each in (layers, [*layers, private])]
    assert [each.settings.select_by for each in chosen] == ["balanced_accuracy", "accuracy"]
    with pytest.raises(feddg.FedDGError, match="have no noise"):
        choosing.Families([chosen[1]])


def test_one_source_falls_back_on_source_validation_and_says_so(drawn, params, tmp_path):
    for site in sorted(drawn.iterdir())[:2]:
        shutil.copytree(site, tmp_path / "two" / site.name)
    (record,) = feddg.run(tmp_path / "two", tmp_path / "out", params=params, held_out=site.name, controls=False)
    assert "source validation" in record["choice"]["rule"]
    assert len(record["choice"]["tried"]) == 2


@pytest.mark.parametrize("changes", [{"parts.encoder": ENCODER}, {"backbone": "tiny_cnn"}])
def test_a_setting_that_names_a_model_needs_an_experiment(changes, drawn, tmp_path):
    with pytest.raises(feddg.FedDGError, match="name its experiment too"):
        feddg.run(drawn, tmp_path, settings=changes)


@pytest.mark.parametrize(("changes", "metric"), [({}, "balanced_accuracy"), ({"select_by": "accuracy"}, "accuracy")])
def test_uneven_classes_get_a_balanced_default(tmp_path, changes, metric):
    counts = {"normal": 9, "ill": 3}
    names = [f"{site}/{label}/{n}.png" for site in "ab" for label, count in counts.items() for n in range(count)]
    data = write_images(tmp_path / "data", names)
    (record,) = feddg.run(data, tmp_path / "out", experiment="fedavg", settings=TINY | changes, held_out="a")
    assert record["settings"]["select_by"] == metric
    assert ("balanced" in Settings(**record["settings"]).method_types) == (not changes)
