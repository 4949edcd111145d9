"""What a team with 4% positives is told, in sentences, tables and the page."""

import csv
import html
import re

import numpy as np
import pytest

from feddg.figures.errors import worst_errors
from feddg.metrics.clustering import score_images
from feddg.records.store import write_record
from feddg.reporting.report import write_run_report
from feddg.reporting.tables import summary_tables
from feddg.reporting.words import answer as answering
from feddg.study.job import run_job
from feddg.study.output import publish
from tests.reporting.test_tables import cells
from tests.support import (
    ROOT,
    TINY,
    command,
    flags,
    grouped,
    job_for,
    result_of,
    site_names,
    stored_records,
    typed,
    write_images,
)

CLASSES = ["ill", "normal"]
# A row for each true class. In all, 7 of 14 are found and 341 of 350 are right.
SITES = {"east": [[0, 0], [0, 80]], "north": [[5, 2], [1, 127]], "south": [[2, 5], [1, 127]]}


@pytest.fixture(scope="module")
def finished(dataset, tmp_path_factory):
    return run_job(job_for(dataset, changes={"rounds": 1}), tmp_path_factory.mktemp("work"))


def scored(confusion, patients=0):
    labels, predicted = np.repeat(np.indices((2, 2)).reshape(2, 4), np.ravel(confusion), axis=1)
    logits = 2.0 * np.eye(2)[predicted]
    groups = [f"p{row * patients // len(labels)}" if patients else None for row in range(len(labels))]
    scores = score_images(logits, labels, groups).model_dump(exclude_unset=True)
    return scores | {"last": scores["selected"], "n_test": len(labels)}


@pytest.fixture
def study(finished):
    def records(sites=SITES, seeds=(0,), select_by="balanced_accuracy", patients=0, **changes):
        shared = result_of(finished) | {"classes": CLASSES, "source_classes": [7, 200], "worst_errors": []}
        shared["settings"] = shared["settings"] | {"select_by": select_by}
        return [
            (
                shared
                | {"held_out": site, "seed": seed, "sources": [other for other in SITES if other != site]}
                | scored(confusion, patients)
                | {key: value(confusion) if callable(value) else value for key, value in changes.items()}
            )
            for site, confusion in sites.items()
            for seed in seeds
        ]

    return records


def answer(records):
    return answering.answer(list(map(typed, records)))


def said(records):
    return "\n".join(answer(records))


def report(records, folder):
    for record in records:
        write_record(folder / "records", typed(record))
    write_run_report(folder, "sites", {}, published=False)
    return html.unescape((folder / "index.html").read_text())


def test_a_model_that_misses_half_the_positives_is_not_praised(study):
    text = said(study())
    assert text.startswith("Does it beat guessing? Yes. At unseen sites its balanced accuracy (the mean share of each ")
    assert "was 74.6% (95% interval " in text and "Guessing gives 50.0%" in text
    assert 'it got 341 of 350 (97.4%) right, where always saying "normal" gets 336 of 350 (96.0%)' in text
    assert 'It found 7 of 14 "ill" images, a sensitivity of 50.0% (26.8 to 73.2)' in text
    assert 'It wrongly called 2 of 336 other images "ill"' in text
    assert "The worst site was south, at 63.9%" in text
    assert 'only 14 of "ill"' in text
    assert "The 2 sites left out scored 64% and 85%" in text
    assert "--controls" in text


def test_imbalance_is_plain_whatever_selected_the_model(study):
    first = said(study(select_by="accuracy"))
    assert (
        "cannot tell. At unseen sites its accuracy" in first
        and "was 96.7%" in first
        and "Guessing gives 94.8%" in first
    )
    assert "with each class counting equally, it scores 74.6% and that rule 50.0%" in first
    assert summary(study(select_by="accuracy"))["Balanced accuracy"].text == "74.6"


def test_a_model_that_learnt_nothing_is_called_so(study):
    assert "Does it beat guessing? No." in (text := said(study(dict.fromkeys(SITES, ((0, 2), (0, 38))))))
    assert "Do not use it yet" in text and "Do not use" not in said(study())


def summary(records):
    (row,) = cells(summary_tables(grouped(records, {}))[0]).values()
    return row


@pytest.mark.parametrize(("select_by", "mean"), [("balanced_accuracy", "74.6"), ("accuracy", "96.7")])
def test_a_site_without_positives_has_no_score(study, select_by, mean, tmp_path):
    records = study(select_by=select_by)
    assert 'east has no "ill" image, so it has no score and is not in the mean: 80 of 80' in said(records)
    assert (summary(records)["east"].text, summary(records)["Avg"].text) == ("one class", mean)
    assert not re.search(r">east</th>.*>100\.0", report(records, tmp_path))
    east, north, _ = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert [east[name] for name in ("balanced_accuracy", "macro_f1", "auroc")] == [""] * 3
    assert float(north["accuracy_low"]) < float(north["accuracy"]) < float(north["accuracy_high"])
    assert float(north["balanced_accuracy"]) == pytest.approx(50 * (5 / 7 + 127 / 128), abs=1e-3)
    assert "none can score" in report(records[:1], tmp_path / "alone")


def test_seeds_that_agree_are_not_certainty(study):
    once, thrice = study(), study(seeds=(0, 1, 2))
    assert "All 3 seeds gave the same result, which makes it no more certain" in said(thrice)
    assert answer(thrice)[:2] == answer(once)[:2]
    assert not any("±" in cell.text for cell in summary(thrice).values())
    assert summary(thrice)["95% interval"] == summary(once)["95% interval"]


def test_counts_are_means_over_seeds_as_the_scores_are(study):
    text = said(study({"north": [[4, 0], [0, 96]]}) + study({"north": [[1, 3], [20, 76]]}, seeds=[1]))
    assert "88.5 of 100 (88.5%) right" in text
    assert '2.5 of 4 "ill" images, a sensitivity of 62.5%' in text


def test_a_mean_that_one_lucky_image_lifts_stands_beside_the_pooled_score(study):
    text = said(study({"north": [[1, 0], [0, 50]], "south": [[9, 90], [0, 50]]}))
    assert "was 77.3%" in text
    assert '(1 "ill" at north); over all sites\' images together, the balanced accuracy is 55.0%' in text


def test_the_command_on_noise_with_few_positives(tmp_path, capsys):
    sites = ("east", "north", "south")
    data = write_images(tmp_path / "noise", site_names(sites, ["normal"], 24) + site_names(sites[1:], ["ill"], 2))
    settings = flags(TINY | {"rounds": 1})
    status, text = command(
        capsys, "run", data, "--out", tmp_path / "out", "--experiment", "fedavg", "--no-images", *settings
    )
    text = " ".join(text.split())
    assert status == 0 and text.startswith("Does it beat guessing? No.")
    for part in (
        'always saying "normal" gets 72 of 76',
        "east has no",
        "worth it? These images",
    ):
        assert part in text
    assert len((tmp_path / "out/results.csv").read_text().splitlines()) == 1 + 3
    assert not list(tmp_path.rglob("*.webp"))


def test_patients_are_counted(study):
    text = said([each | {"group_unit": "lesion"} for each in study({"north": [[30, 10], [0, 40]]}, patients=8)])
    assert "By lesion, it got 7 of 8 (87.5%) right" in text
    assert "few lesions: only 8 at north" in text
    assert "One site cannot tell" in text


@pytest.mark.parametrize(
    ("alone", "verdict"),
    [([[10, 90], [0, 100]], "Yes"), ([[100, 0], [0, 100]], "No"), ([[69, 31], [0, 100]], "These images cannot tell")],
)
def test_was_federating_worth_it(study, alone, verdict, tmp_path):
    ours = [[70, 30], [0, 100]]
    records = study({"north": ours}, controls={"alone": {"east": scored(alone)}, "pooled": scored(ours)})
    assert f"Was federating worth it? {verdict}. Together" in said(records)
    assert f"A source site training alone scores {50 + alone[0][0] / 2}%" in said(records)
    assert ("east alone did as well or better" in said(records)) == (verdict == "No")
    assert "federating differs by +0.0 points (−" in said(records)
    assert all(name in report(records, tmp_path) for name in ("east alone", "Sources pooled", "the commonest class"))


def test_summaries_alone_give_the_same_sentences(study, tmp_path):
    """As a real federation's sites send them."""
    records = study(sampling=None, source_classes=None)
    assert said(records) == said(study())
    assert 'alt="ROC curves"' in report(records, tmp_path)


def test_the_first_releases_records_have_an_answer():
    assert "95% interval" in answer(stored_records(ROOT / "tests/stored/1/records"))[0]


def test_the_choice_the_gain_of_adapting_and_the_notes_show(study, tmp_path):
    tried = [{"experiment": "frozen", "score": 61.25, "loss": 1.0}, {"experiment": "cnn", "score": 48.0, "loss": 2.0}]
    skipped = [{"experiment": "lora", "why": "too slow"}]
    records = study(
        choice={"rule": "By source.", "budget_minutes": 20, "chosen": "frozen", "tried": tried, "skipped": skipped},
        adapted={"before": {"balanced_accuracy": 70.0}, "labelled": {"balanced_accuracy": 91.0}, "unlabelled": None}
        | {"per_class": 5, "draws": 10},
        privacy={"epsilon": 2.0, "delta": 1e-5, "unit": "image"},
        notes=["its pretraining may include these images"],
    )
    page = report(records, tmp_path)
    assert "91.0" not in answer(records)[0]
    for text in (
        "from 70.0% to 91.0% with 5 labelled",
        "frozen in 3 of 3 runs",
        "48.0",
        "lora was not used, as too slow",
    ):
        assert text in page
    for text in (said(records), *((tmp_path / name).read_text() for name in ("results.csv", "tables.md"))):
        assert "its pretraining may include these images" in text
        assert "ε = 2" in text


def test_two_experiments_are_paired_on_their_images(study, tmp_path):
    worse = study(SITES | {"north": [[2, 5], [1, 127]]}, experiment="other", finished="2000")
    assert re.search(r">other</th>.*>\+10\.7 \[[^]]*\]<", report(worse + study(), tmp_path))


def test_a_rare_classes_errors_are_not_hidden_by_a_common_ones():
    logits = np.array([[0, 9 - row / 10] for row in range(10)] + [[1, 0], [0, 5]])
    assert [error.row for error in worst_errors(logits, np.array([0] * 10 + [1, 1]))] == [0, 10, 1, 2, 3, 4]


def test_pictures_of_the_worst_errors_show_unless_images_are_left_out(finished, tmp_path):
    worst = finished.predictions["painted"].paths[finished.record.worst_errors[0].row]
    publish(tmp_path, [finished], "", published=False)
    page, review = ((tmp_path / name).read_text() for name in ("index.html", "review.html"))
    assert (review.count("data:image/jpeg"), worst in review.replace("<wbr>", "")) == (6 + 4, True)
    assert review.count("Evidence for ") == 4
    # One site, one round and one experiment would each be a plot of one dot.
    assert (re.findall(r"data:image/(\w+)", page), worst in page) == (["svg"], False)
    (mine := tmp_path / "figures/mine.webp").write_bytes(finished.figures[0].read_bytes())
    publish(tmp_path, [finished], "", published=False, images=False)
    assert not (tmp_path / "review.html").exists()
    assert list(tmp_path.rglob("*.webp")) == [mine]


def test_one_lesion_gives_one_of_the_worst_errors():
    logits = np.array([[0, 9 - row] for row in range(4)])
    assert [error.row for error in worst_errors(logits, np.zeros(4, int), "aaba")] == [0, 2]


def test_each_control_stands_beside_ours_on_the_same_sites(study, tmp_path):
    north, south = study({name: SITES[name] for name in ("north", "south")})
    report([north | {"controls": {"alone": {"south": scored([[0, 7], [0, 128]])}}}, south], tmp_path)
    rows = [
        row
        for row in csv.DictReader((tmp_path / "tables.csv").read_text().splitlines())
        if row["method"] == "south alone"
    ]
    row = {each["column"]: each["value"].lstrip("'") for each in rows}
    assert (row["Mean"], row["Ours, on the same sites"], row["Ours less this"][:5]) == ("50.0", "85.3", "+35.3")


def test_a_site_that_adapting_harmed_is_named(study):
    def adapted(after):
        return {
            "before": {"balanced_accuracy": 70},
            "unlabelled": {"balanced_accuracy": after},
            "per_class": 5,
            "draws": 1,
        }

    _, north, south = study()
    text = said([north | {"adapted": adapted(90)}, south | {"adapted": adapted(60)}])
    assert "from 70.0% to 75.0%" in text and "it did harm at south (70.0% to 60.0%)" in text


def test_a_users_study_names_no_internal_row_and_no_folder_that_is_not_there(study, tmp_path):
    page = report(study(experiment="auto"), tmp_path).partition("</style>")[2]
    assert "the chosen model" in page and not re.search(r">[^<]*\b(auto|PACS|earlier)\b", page)


def test_a_perfect_model_has_no_weakest_class(finished):
    scores = score_images(np.eye(5), np.arange(5)).model_dump(exclude_unset=True)
    assert "weakest" not in said([result_of(finished) | scores]) and "weakest" in said([result_of(finished)])
