"""The default: an ensemble whose settings follow from the sources' images and from the budget."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.numpy import load_file

import feddg
from feddg.data.dataset import Item
from feddg.data.ingest import ingest
from feddg.data.listing.files import scan_folder
from feddg.data.shapes import Shapes
from feddg.settings.params import AUTO, Params
from feddg.study.default import provisional
from feddg.study.default.budget import affordable
from feddg.study.default.rules import Rules, network_share
from feddg.study.default.trials import plan_member, plan_trial
from feddg.study.run import selection_of
from feddg.study.spec import Study
from tests.support import PRESETS, assert_bundle_gives_record, site_names, sites_of, tiny_default, write_images

pytestmark = pytest.mark.usefixtures("encoder")


@pytest.fixture(scope="module")
def params(tmp_path_factory):
    (file := tmp_path_factory.mktemp("params") / "params.yaml").write_text(yaml.safe_dump(tiny_default()))
    return file


def default_on(dataset, work, changes=None):
    selection = selection_of(Params.model_validate(tiny_default()), AUTO, changes or {}, "", None)
    return Study(AUTO, selection), sites_of(dataset, work), selection.candidates


def shapes(*sizes):
    return Shapes.of_site([Item("", "", "", "", width=width, height=height) for width, height in sizes])


def test_the_share_follows_the_gap_and_is_shrunk_where_sites_are_few():
    assert network_share(70, 70, 3) == 0.5
    # Log-odds of 0 and of ln(76 / 26) = 1.073. Two sites give 1 times that gap, and eight give 1.6 times.
    assert (network_share(50, 75, 2), network_share(50, 75, 8), network_share(75, 50, 2)) == (0.75, 0.85, 0.25)
    assert (network_share(100, 60, 3), network_share(0, 100, 3)) == (0, 1)


@pytest.mark.parametrize(
    ("sizes", "largest", "size", "pads"),
    [
        ([(28, 28)], 128, 64, False),
        ([(90, 90)], 128, 96, False),
        ([(4000, 3000)], 128, 128, False),
        ([(900, 300), (600, 200)], 80, 80, False),
        ([(300, 100), (100, 300)], 224, 224, True),
        ([], 96, 96, False),
    ],
)
def test_size_and_aspect_follow_the_images(sizes, largest, size, pads):
    decided = Rules(largest=largest).decide(shapes(*sizes))
    assert (decided.size, decided.keep_aspect) == (size, pads)


def test_sites_that_each_have_one_aspect_are_not_padded():
    assert not (shapes((300, 100)) + shapes((100, 300))).vary


def test_a_gpu_gets_the_larger_network():
    ensemble = selection_of(PRESETS, AUTO, {}, "", None).candidates[1]
    networks = [ensemble.decided(Rules(has_gpu=has).decide(Shapes())).backbone_options for has in (False, True)]
    assert [each.backbone for each in networks] == ["resnet18_short", "timm:convnext_tiny.fb_in22k"]


def test_a_smaller_budget_shrinks_the_network_then_its_rounds_and_then_drops_it(dataset, tmp_path):
    study, sites, candidates = default_on(dataset, tmp_path)
    sites.shapes = lambda _: Shapes()
    ladders = [affordable(study, sites, candidates, minutes)[1:] for minutes in np.geomspace(0.1, 0.01, 25)]
    steps = list(dict.fromkeys((own[0].rules.largest, own[0].rules.rounds) if own else None for own in ladders))
    assert steps[0] == (128, 3) and steps[-2:] == [(64, 2), None]
    assert steps[:-1] == sorted(steps[:-1], reverse=True)


def test_the_users_settings_are_left_alone(dataset, tmp_path):
    changes = {"image_size": 48, "rounds": 7, "encoder": {"views": 0}, "options": {"ensemble": {"share": 0.9}}}
    study, sites, candidates = default_on(dataset, tmp_path, changes)
    settings = study.request(sites, affordable(study, sites, candidates, 20)[1], sites.names).settings
    assert (settings.trained_size, settings.rounds, settings.encoder.views) == (48, 7, 0)
    assert settings.backbone_options.share == 0.9


@pytest.mark.parametrize(("count", "fits"), [(3, 3), (5, 10), (6, 10), (23, 10)])
def test_all_folds_together_need_ten_trials_at_most_and_none_sees_its_held_out_site(count, fits):
    names = [f"site {number:02}" for number in range(count)]
    sites = SimpleNamespace(names=names, scorable=names, can_validate=lambda *_: True)
    study, candidate = SimpleNamespace(request=lambda _, __, sources: frozenset(sources)), SimpleNamespace(settings=0)
    plans = {fold: plan_trial(study, sites, candidate, fold) for fold in names}
    plans[None] = plan_member(study, sites, candidate, None)
    assert len({sources for plan in plans.values() for sources in plan.values()}) == fits
    assert plans[None].keys() == set(names)
    for fold, plan in plans.items():
        assert len(plan) >= count * 0.6 and fold not in plan
        assert not any({fold, site} & sources for site, sources in plan.items())


@pytest.mark.slow
def test_it_ships_the_ensemble_that_it_reports_and_says_what_was_decided(drawn, params, tmp_path, capsys):
    records = feddg.run(drawn, tmp_path, params=params, held_out="painted", final=True)
    printed, (record,) = capsys.readouterr().err, records
    assert re.search(r"(?s)takes up to about \d+ minute.*So far, frozen_depths alone.*Weighing the members", printed)
    frozen, network = (each["score"] for each in record["choice"]["tried"])
    assert record["settings"]["options"]["ensemble"]["share"] == network_share(frozen, network, 3)
    assert record["settings"]["encoder"]["views"] == 1
    assert {"before", "unlabelled", "labelled"} <= set(record["adapted"])
    assert_bundle_gives_record(tmp_path, record, drawn)
    for file in ("index.html", "model/README.md"):
        assert all(each in (tmp_path / file).read_text() for each in ("Turning keeps the label", "the budget allows"))


@pytest.mark.slow
def test_only_the_sources_shapes_decide_on_padding(params, tmp_path):
    data = write_images(tmp_path / "data", site_names(count=5), 32)
    for number, file in enumerate(sorted(data.glob("north/*/*"))):
        Image.open(file).resize((90, 20) if number % 2 else (20, 90)).save(file)
    records = feddg.run(data, tmp_path / "out", params=params, final=False, controls=False)
    assert {each["held_out"]: each["settings"]["keep_aspect"] for each in records} == {"north": False, "south": True}
    for record in records:
        assert record["settings"]["options"]["ensemble"]["share"] == 0.5
        assert_bundle_gives_record(tmp_path / "out", record, data)


def test_the_sample_is_even_over_sites_and_classes(tmp_path):
    names = [*site_names(classes=["common"], count=30), *site_names(classes=["rare"], count=2)]
    dataset = ingest("uneven", scan_folder(write_images(tmp_path / "data", names)), [], tmp_path / "ingested")
    items = [dataset.items[row] for row in provisional.sample_rows(dataset, 14)]
    for site in dataset.domains:
        assert sorted(item.label for item in items if item.domain == site) == ["common"] * 5 + ["rare"] * 2


def test_a_provisional_estimate_comes_first_and_changes_and_leaves_nothing(
    drawn, params, tmp_path, monkeypatch, capsys
):
    def run(name):
        monkeypatch.setenv("FEDDG_CACHE", str(tmp_path / f"cache of {name}"))
        (record,) = feddg.run(drawn, tmp_path / name, params=params, held_out="neon", budget=0, controls=False)
        shards = list(tmp_path.glob(f"cache of {name}/features/features-*/*.safetensors"))
        return record, capsys.readouterr().err, sum(len(load_file(shard)) for shard in shards)

    plain, quiet, encoded = run("plain")
    # As if an image took four seconds.
    monkeypatch.setattr(provisional, "feature_minutes", lambda _, images: images / 15)
    monkeypatch.setattr("feddg.study.local.LocalSites._speed", lambda *_: 1)
    record, printed, with_sample = run("long")
    assert "rovisional" not in quiet
    assert re.search(r"(?s)from 30 images.*Provisional: a balanced accuracy of about \d+%.*Trying", printed)
    assert with_sample == encoded == 60
    assert record["selected"]["confusion"] == plain["selected"]["confusion"]
    texts = [
        file.read_text() for pattern in ("*.html", "*.md", "*.json") for file in (tmp_path / "long").rglob(pattern)
    ]
    assert "rovisional" not in json.dumps(texts)
