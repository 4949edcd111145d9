"""The default study over Flower: the choice of a family, the question and subgroups, as on one machine."""

import re

import pytest
import yaml
from safetensors.torch import load_file

import feddg
from feddg.errors import FedDGError
from feddg.flower.agreement import STUDY, Agreement, read_agreement
from feddg.flower.credentials import site_folder
from feddg.flower.envelope import Model
from feddg.flower.preview import what_would_leave
from feddg.flower.server import RemoteSites, run_study
from feddg.flower.site import Site
from feddg.flower.traffic import HELD
from feddg.flower.trust import foreign
from feddg.methods.message import Refusal
from feddg.privacy.audit import AUDIT, SUBGROUPS, read_log
from feddg.study.default.budget import affordable
from feddg.study.default.rules import Decided
from tests.flower.support import (
    QUICK,
    THREE,
    Direct,
    agree,
    arrange,
    small_families,
    started,
    with_label_files,
)
from tests.sites import CONSENT
from tests.support import ENCODER, TINY_ENCODER, command, same_bits, sites_of, stored_records

pytestmark = pytest.mark.usefixtures("encoder")
FAMILIES = ("frozen_depths", "ensemble")
INIT = ("--server", "127.0.0.1:1", "--site", "a", "--site", "b", "--site", "c", "--class", "x", "--class", "y")


def by_site(records):
    return {record["held_out"]: record for record in records}


@pytest.mark.slow
def test_the_default_ends_at_the_scores_and_models_of_one_process(tmp_path, monkeypatch, capsys):
    small_families(monkeypatch, FAMILIES)
    data = with_label_files(tmp_path / "data", THREE, lambda site, number: "FM"[number % 2])
    question = {"positive": "dog", "sensitivity": 0.8, "prevalence": 0.1}
    study, post = started(tmp_path / "s", data, sites=THREE, experiment="auto", subgroups=("sex",), **question)
    run_study(study, post, out := tmp_path / "out")
    # After the greeting, 7 fits of each family at most, 3 controls of each, and one question about subgroups.
    trips = int(re.search(r"That took (\d+) round trips", capsys.readouterr().err)[1])
    assert 20 < trips < min(120, len(post.seen))
    local = feddg.run(data / "all.csv", tmp_path / "local", columns={"subgroup_columns": ["sex"]}, **question)
    ours, theirs = by_site(stored_records(out / "records")), by_site(local)
    assert ours.keys() == theirs.keys() == set(THREE)
    for site, record in ours.items():
        for key in ("choice", "setting", "selected", "summary", "threshold", "at_threshold", "subgroups"):
            assert record[key] == theirs[site][key], key
        assert [each["experiment"] for each in record["choice"]["tried"]] == ["frozen_depths", "ensemble's network"]
        assert set(record["subgroups"]["sex"]) == {"F", "M"}
        alone = [
            {name: own["selected"] for name, own in each["controls"]["alone"].items()}
            for each in (record, theirs[site])
        ]
        assert alone[0] == alone[1] != {}
    assert same_bits(*(load_file(folder / "model/weights.safetensors") for folder in (out, tmp_path / "local")))
    # The final model's temperature is fitted to binned scores here, and its threshold is on that scale.
    asked = [feddg.load_bundle(folder).question for folder in (out, tmp_path / "local")]
    assert asked[0].model_dump(exclude={"threshold"}) == asked[1].model_dump(exclude={"threshold"})
    assert asked[0].threshold == pytest.approx(asked[1].threshold, abs=0.02)
    assert all(each in (out / "index.html").read_text() for each in ("What was tried", "Subgroups", "The threshold"))
    assert "Patient-" not in post.heard


def test_the_budget_reaches_the_same_families_as_on_one_machine(drawn, dataset, tmp_path, monkeypatch):
    small_families(monkeypatch, FAMILIES)
    study = arrange(tmp_path / "s", drawn, "auto", {}, held_out=None)
    asked = {}
    for sites in (sites_of(dataset, tmp_path), RemoteSites(study, Direct(tmp_path / "s"), tmp_path)):
        own, minutes = asked.setdefault(type(sites), []), sites.minutes
        monkeypatch.setattr(
            sites, "minutes", lambda requests, own=own, minutes=minutes: own.append(minutes(requests)) or 0
        )
        affordable(study.study(), sites, study.candidates(), 1)
        own += [sites.images, sites.shapes(sites.names[1:])]
    here, there = asked.values()
    assert here == there
    assert here[0] > here[1] > 0


def test_a_family_that_a_policy_forbids_is_skipped_and_never_answered(drawn, tmp_path, monkeypatch):
    small_families(monkeypatch, FAMILIES)
    study, post = arrange(tmp_path / "s", drawn, "auto", {}), Direct(tmp_path / "s")
    agree(site_folder(post.folder, "neon"), {"sites_may_read": False})
    run_study(study, post, tmp_path / "out")
    (skipped,) = stored_records(tmp_path / "out/records")[0]["choice"]["skipped"]
    assert re.match("neon declines it: .*sum of two sites.*sites_may_read", skipped["why"])
    assert not post.replies_of("neon", "train")
    shown = what_would_leave(post.running["neon"])
    assert re.search(
        r"(?s)Family frozen_depths.*moments: moments.*Family ensemble.*survey: survey.*train: weights.*decline it",
        shown,
    )

    # A server that takes no notice is refused.
    monkeypatch.setattr(RemoteSites, "objection", lambda *_: None)
    with pytest.raises(FedDGError, match=r"site neon stopped the run in round 1 .*sites_may_read"):
        run_study(study, post, tmp_path / "out")


@pytest.mark.parametrize(
    ("rules", "cause"),
    [({"sites_may_read": False}, "model of its images alone"), ({"least_peers": 1}, "1 other sites in a sum")],
)
def test_trials_on_one_site_need_its_consent(drawn, tmp_path, monkeypatch, rules, cause):
    small_families(monkeypatch, FAMILIES)
    study = arrange(tmp_path / "s", drawn, "auto", {}, sites=THREE, rules=CONSENT | rules)
    with pytest.raises(FedDGError, match=f"before the first round.*{cause}"):
        run_study(study, Direct(tmp_path / "s"), tmp_path / "out")


@pytest.mark.parametrize("decided", [{"network": "large"}, {"rounds": 4}])
def test_a_site_takes_no_setting_that_its_study_does_not_leave_open(decided, drawn, tmp_path, monkeypatch):
    small_families(monkeypatch, FAMILIES)
    arrange(tmp_path / "s", drawn, "auto", {})
    ensemble = Site(site_folder(tmp_path / "s", "neon"), [ENCODER]).families[1]

    def settings(**values):
        return ensemble.settings_for(Model(seed=0, alone=False, balanced=False, family=1, decided=Decided(**values)))

    assert (settings(size=96).trained_size, settings(rounds=2).rounds) == (96, 2)
    with pytest.raises(Refusal, match="does not leave that setting"):
        settings(**decided)


def test_a_sites_sums_travel_once_for_all_fits(drawn, tmp_path, capsys):
    study = arrange(tmp_path / "s", drawn, "frozen_siglip2", TINY_ENCODER, sites=THREE, held_out=None)
    run_study(study, post := Direct(tmp_path / "s"), tmp_path / "out")
    replies = post.replies_of("flat", "moments")
    assert [(bool(reply.tensors), HELD in reply.meta) for reply in replies] == [(True, False), (False, True)]
    # The greeting, and in each of three folds the sums, validation and the left-out site.
    assert "That took 10 round trips" in capsys.readouterr().err


def test_no_subgroup_tells_of_a_few_patients(tmp_path):
    def sex(site, number):
        return "Rare" if number == 0 else "F" if number < 7 else "M"

    data = with_label_files(tmp_path / "data", THREE, sex)
    more = {"settings": QUICK, "held_out": ("painted",), "final": False, "controls": False, "subgroups": ("sex",)}
    study, post = started(tmp_path / "s", data, sites=THREE, experiment="fedavg", **more)
    run_study(study, post, tmp_path / "out")
    (record,) = stored_records(tmp_path / "out/records")
    # With M, the rest of each class would be the one rare patient.
    assert {
        value: sum(map(sum, own["selected"]["confusion"])) for value, own in record["subgroups"]["sex"].items()
    } == {"F": 12}
    assert "Rare" not in post.heard
    (reply,) = [reply for _, _, reply in post.seen if "subgroups" in reply.meta]
    assert not reply.tensors and "histograms" not in str(reply.meta)
    own = site_folder(post.folder, "painted")
    assert [list(entry.kinds) for entry in read_log(own / AUDIT) if SUBGROUPS in entry.kinds] == [[SUBGROUPS]]
    shown = what_would_leave(post.running["painted"])
    assert all(each in shown for each in ("sex F: 12 of 12 images", "sex M: held back", "sex Rare: held back"))

    (asked,) = [asked for _, asked, own_reply in post.seen if own_reply is reply]
    agree(own, {"messages": ["weights", "scores", "single scores", "single counts", "familiarity"]})
    post.send("painted", asked)
    assert "does not list 'single subgroups'" in post.replies["painted"][1].meta["refused"]
    run_study(study, post, tmp_path / "other")
    assert not stored_records(tmp_path / "other/records")[0].get("subgroups")


def test_init_writes_the_default_with_its_question(tmp_path, capsys):
    more = "--positive", "y", "--sensitivity", "90", "--subgroup-column", "sex", "--budget", "5"
    assert not command(capsys, "flower", "init", tmp_path / "a", *INIT, *more)[0]
    study = read_agreement(site_folder(tmp_path / "a", "b"))
    assert (study.experiment, study.question.sensitivity, study.subgroups, study.budget) == ("auto", 0.9, ("sex",), 5)
    assert not command(capsys, "flower", "init", tmp_path / "b", *INIT, "-S", "privacy.masking=true")[0]
    assert yaml.safe_load((tmp_path / "b/server" / STUDY).read_text())["experiment"] == "frozen_depths"


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (("-S", "privacy.epsilon=2"), "cannot choose among families"),
        (("--experiment", "auto", "-S", "privacy.masking=true"), "cannot choose among families"),
        (("--experiment", "private_siglip2", "--sensitivity", "0.9"), "a threshold needs scores without noise"),
        (("--experiment", "private_siglip2", "--subgroup-column", "sex"), "leaves none out"),
        (("--experiment", "fedavg", "--budget", "5"), "does not go with an experiment"),
        (("--positive", "z", "--sensitivity", "0.9"), "unknown class 'z'"),
    ],
)
def test_init_refuses_a_study_that_could_not_run(tmp_path, capsys, more, cause):
    assert cause in command(capsys, "flower", "init", tmp_path / "s", *INIT, *more)[0]
    assert not (tmp_path / "s").exists()


def test_the_default_names_nothing_foreign_unless_its_settings_do():
    given = {"server": "127.0.0.1:1", "sites": ("a", "b"), "classes": ("x", "y"), "experiment": "auto"}
    assert not foreign(Agreement(**given))
    assert set(foreign(Agreement(settings={"options.visitor": {}, "encoder.models": ENCODER}, **given))) == {
        "visitor",
        ENCODER,
    }
