"""A study's own question and its subgroups, from `run` to `predict`, `evaluate`, `calibrate` and the ONNX file."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import feddg
from feddg.metrics.clustering import score_subgroups
from feddg.metrics.thresholds import Target, counts_at, predictive_values
from feddg.records.record import Question, as_subgroups
from feddg.records.subgroups import findings
from feddg.study.default.select import score_trials
from tests.patches import picture, write_site, write_sites
from tests.support import ENCODER, TINY, command, flags, stored_records, write_images

ON_ENCODER = {"encoder.models": [ENCODER], "precision": "fp32"}
ASKED = "--positive", "ill", "--sensitivity", 0.9, "--prevalence", 0.02


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def write_labels(folder, site=None):
    """Two images to a patient. Each patient's age and sex follow from their number."""
    lines = ["path,site,label,patient,Sex,age"]
    for file in sorted(folder.rglob("*.png")):
        path, patient = file.relative_to(folder), int(file.stem) // 2
        cells = (
            path,
            site or path.parts[0],
            path.parent.name,
            f"{path.parent.name}{patient}",
            "FfMM"[patient % 4],
            31 + 9 * patient,
        )
        lines.append(",".join(map(str, cells)))
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return write_labels(write_sites(tmp_path_factory.mktemp("data")))


@pytest.fixture(scope="module")
def out(labels, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    asked = {"sensitivity": 0.9, "prevalence": 0.02, "columns": {"subgroup_columns": ["sex", "age"]}}
    feddg.run(labels, folder, experiment="frozen_siglip2", settings=ON_ENCODER, seeds=[0, 1], **asked)
    return folder


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("new") / "west", 3)


def test_a_specificity_is_the_sensitivity_of_the_other_images():
    histograms = np.zeros((2, 256), int)
    histograms[0, 100:120], histograms[1, 110:130] = 1, 1
    # The second highest of twenty others, which a further one passes with a chance of 2 in 21.
    assert Target("specificity", 0.9).first_bin(histograms) == 119
    assert counts_at(histograms, 119) == [[19, 1], [9, 11]]
    assert Target("sensitivity", 0.9).other_rate(histograms) == 60


def test_predictive_values_by_hand():
    """Of 10,000 people 200 are ill: 180 are found, and 980 of the others are called ill."""
    assert predictive_values(90, 90, 2) == pytest.approx((100 * 180 / 1160, 100 * 8820 / 8840))


def test_each_records_counts_are_what_its_own_bundle_gives(out, labels):
    for record in (each for each in stored_records(out / "records") if each["seed"] == 0):
        bundle = feddg.load_bundle(out / f"models/without-{record['held_out']}")
        assert bundle.question.threshold == record["threshold"] == bundle.operating_point().threshold
        called = [
            [each.positive for each in bundle.predict(labels.parent / record["held_out"] / name)]
            for name in ("well", "ill")
        ]
        assert record["at_threshold"] == [[own.count(False), own.count(True)] for own in called]
        assert record["question"]["threshold"] == feddg.load_bundle(out).question.threshold
    assert not list(out.glob("models/*seed1"))


def test_the_question_leads_the_terminal_the_report_and_the_card(labels, encoder, tmp_path, capsys):
    status, printed = command(
        capsys, "run", labels, "--out", tmp_path, "--experiment", "frozen_siglip2", *flags(ON_ENCODER), *ASKED
    )
    assert status == 0 and printed.startswith("Set for a sensitivity of 90%, it found ")
    page, card, methods = ((tmp_path / name).read_text() for name in ("index.html", "model/README.md", "methods.md"))
    assert page.index("Set for a sensitivity of 90%") < page.index("Does it beat guessing?")
    assert card.split("\n\n")[1].startswith('For a sensitivity of 90%, this model calls an image "ill" from')
    for text in (" ".join(printed.split()), page, card, methods):
        assert "The AUROC" in text and "Where 2% of images have the class" in text
    assert methods.count("Open: only you can say") == 9 and "3 sites" in methods


def test_the_question_decides_among_models(dataset):
    """One model ranks perfectly and calls everything ill. Balanced accuracy would prefer any other."""
    from types import SimpleNamespace as Stub

    from feddg.metrics.clustering import score_images

    labels = np.arange(40) % 2
    scored = score_images(np.stack([0 * labels, 3.0 + labels], axis=1), labels)
    sites = Stub(classes=["well", "ill"], try_fits=lambda *_: [Stub(scores={"north": scored})])
    plan = {"north": Stub(settings=Stub(select_by="balanced_accuracy"))}
    assert score_trials(sites, [plan])[0].value == 50
    assert score_trials(sites, [plan], (), Question(positive="ill", sensitivity=0.9))[0].value == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--positive", "il", "--sensitivity", 90], "did you mean 'ill'"),
        (["--sensitivity", 90, "--specificity", 90], "give one"),
        (["--prevalence", 0.1], "--prevalence needs"),
        (["--sensitivity", 90, "-S", "privacy.epsilon=2", "-S", "freeze_batch_norm=true"], "scores without noise"),
        (["--subgroup-column", "patient"], "holds each image's group"),
        (["--subgroup-column", "device"], "no label file of this data has the column 'device'"),
    ],
)
def test_each_mistake_gets_a_message(labels, tmp_path, capsys, options, message):
    assert (
        message
        in command(capsys, "run", labels, "--out", tmp_path, "--experiment", "fedavg", *flags(TINY), *options)[0]
    )


def test_predict_uses_the_question_unasked_and_answers_by_case(out, new, tmp_path, capsys):
    images = table(command(capsys, "predict", out, new)[1])
    threshold = feddg.load_bundle(out).question.threshold
    assert [row["positive"] for row in images] == [str(float(row["p(ill)"]) >= threshold).lower() for row in images]
    listed = write_labels(shutil.copytree(new, tmp_path / "west"), "west")
    cases = table(command(capsys, "predict", out, listed, "--group-column", "patient")[1])
    assert [(row["case"], row["images"]) for row in cases[:2]] == [("ill0", "2"), ("ill1", "2")] and len(cases) == 10
    assert float(cases[0]["p(ill)"]) == pytest.approx(np.mean([float(row["p(ill)"]) for row in images[:2]]), abs=1e-5)
    assert [row["case"] for row in table(command(capsys, "predict", out, new, "--group-pattern", "ill|well")[1])] == [
        "ill",
        "well",
    ]


def test_subgroups_add_up_to_their_site_and_tell_of_no_single_image(out):
    record = stored_records(out / "records")[0]
    assert (list(record["subgroups"]["sex"]), list(record["subgroups"]["age"])) == (
        ["M", "f"],
        ["20 to 39", "40 to 59", "60 to 79"],
    )
    for own in record["subgroups"].values():
        assert (
            np.sum([each["selected"]["confusion"] for each in own.values()], axis=0).tolist()
            == record["selected"]["confusion"]
        )
        assert np.sum([each["at_threshold"] for each in own.values()], axis=0).tolist() == record["at_threshold"]
        assert not any("summary" in each for each in own.values())
    assert "too small to tell" in (out / "index.html").read_text()


def test_a_subgroup_that_does_worse_is_named_and_another_mix_of_classes_is_not():
    def verdicts(groups):
        """`groups` holds each one's confusion matrix."""
        cells = [
            (name, *cell)
            for name, own in groups.items()
            for cell in np.ndindex(3, 3)
            for _ in range(own[cell[0]][cell[1]])
        ]
        names, labels, predicted = map(np.array, zip(*cells, strict=True))
        scored = score_subgroups(
            np.eye(3)[predicted], labels, [None] * len(names), [{"device": str(name)} for name in names]
        )
        return {each.value: each.verdict for each in findings([[as_subgroups(scored)]])}

    good, bad, tiny = (
        [[45, 5, 0], [5, 45, 0], [0] * 3],
        [[25, 25, 0], [25, 25, 0], [0] * 3],
        [[2, 0, 0], [0, 2, 0], [0] * 3],
    )
    assert verdicts({"a": good, "b": bad, "c": tiny}) == {
        "a": "no sign of doing worse",
        "b": "does worse",
        "c": "too small to tell",
    }
    assert set(verdicts({"a": good, "b": [*good[:2], [50, 50, 0]]}).values()) == {"no sign of doing worse"}


def test_evaluate_gives_the_question_subgroups_and_whether_it_beats_guessing(out, new, tmp_path, capsys):
    listed = write_labels(shutil.copytree(new, tmp_path / "west"), "west")
    scores = json.loads(command(capsys, "evaluate", out, listed, "--subgroup-column", "sex", "--json")[1])
    assert scores["answer"][0].startswith("For a sensitivity of 90%") and "Where 2% of images" in scores["answer"][0]
    assert sum(each["images"] for each in scores["subgroups"]) == 20
    assert scores["sites"]["west"]["beats_guessing"] == (
        scores["sites"]["west"]["intervals"]["balanced_accuracy"][0] > 50
    )
    printed = command(capsys, "evaluate", out, write_site(tmp_path / "swapped", 4, swapped=True))[1]
    assert "not shown to beat guessing, which gives 50.0%" in printed
    assert "sex: M" in command(capsys, "evaluate", out, listed, "--subgroup-column", "sex")[1]


def test_without_labels_evaluate_says_what_has_moved(out, tmp_path, capsys):
    def month(name, ill):
        (tmp_path / name).mkdir()
        for number in range(60):
            picture(100 + number, number < ill, number % 3).save(tmp_path / name / f"{number}.png")
        return feddg.load_bundle(out).evaluate(tmp_path / name)

    usual = month("usual", 20)
    noise = feddg.load_bundle(out).evaluate(write_images(tmp_path / "noise", [f"{n}.png" for n in range(25)], 32))
    assert (usual["check_with_labels"], noise["check_with_labels"]) == (False, True)
    assert usual["distance"] < 1 < noise["distance"]
    assert "the predicted classes have moved" in month("outbreak", 60)["answer"][-1]
    assert "% in validation" in command(capsys, "evaluate", out, tmp_path / "usual")[1]


def test_calibrate_gives_an_adapted_model_a_threshold_and_says_what_more_it_needs(out, new, tmp_path, capsys):
    feddg.adapt(out, new, adapted := tmp_path / "adapted", labelled=False)
    assert feddg.load_bundle(adapted).question.threshold is None
    assert "give others" in command(capsys, "calibrate", adapted, new, "--out", tmp_path / "no")[0]
    for ill, number in np.ndindex(2, 20):
        (folder := tmp_path / "more" / ("ill" if ill else "well")).mkdir(parents=True, exist_ok=True)
        picture(200 + number, bool(ill), 3).save(folder / f"{number}.png")
    status, printed = command(capsys, "calibrate", adapted, tmp_path / "more", "--out", tmp_path / "set")
    # 0.9 to the power of 29 is the first under 0.05.
    assert status == 0 and 'It needs 9 more images of "ill"' in printed
    before, after = (feddg.load_bundle(tmp_path / name) for name in ("adapted", "set"))
    assert np.mean([each.positive for each in after.predict(tmp_path / "more/ill")]) >= 0.9
    temperature = json.loads((tmp_path / "set/model.json").read_text())["calibration"]["temperature"]
    odds = [np.log(np.divide(*model.probabilities(new / "ill/0.png")[0])) for model in (before, after)]
    assert odds[1] == pytest.approx(odds[0] / temperature, rel=1e-2)


@pytest.mark.slow
def test_the_onnx_file_holds_the_question_and_answers_it(out, new, tmp_path):
    (bundle := feddg.load_bundle(out)).export(tmp_path / "model.onnx")
    import onnxruntime

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["question"])["threshold"] == bundle.question.threshold
    predictions = bundle.predict(new)
    images = np.stack([np.asarray(Image.open(each.path)) for each in predictions])
    assert session.run(["positive"], {"images": images})[0].tolist() == [each.positive for each in predictions]
