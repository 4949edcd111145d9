"""The commands that use a trained model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from feddg.cli.options import (
    AsJson,
    Data,
    DeviceName,
    DomainColumn,
    GroupColumn,
    GroupPattern,
    Images,
    LabelColumn,
    Labelled,
    Model,
    PathColumn,
    Positive,
    Prevalence,
    Sensitivity,
    Skip,
    Specificity,
    SubgroupColumns,
    json_text,
    named_columns,
)
from feddg.errors import FedDGError

if TYPE_CHECKING:
    from feddg.bundle.bundle import Bundle
    from feddg.metrics.thresholds import OperatingPoint


def predict(
    model: Model,
    images: Images,
    out: Annotated[Path | None, Option(help="A .csv or .json file, in place of standard output.")] = None,
    as_json: AsJson = False,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    positive: Positive = None,
    path_column: PathColumn = None,
    group_column: Annotated[str | None, Option(help="The list's column of cases. Each case gets one answer.")] = None,
    group_pattern: GroupPattern = None,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Write each image's label, its probabilities and whether it is unfamiliar, as CSV or JSON."""
    from feddg.core.ledger import check_replaceable, replacing_own

    if out and out.suffix.lower() not in (".csv", ".json"):
        raise FedDGError(f"--out must name a .csv or .json file, not {out}")
    if out:
        _check_output(out, images)
        check_replaceable(out)
    from feddg.bundle.bundle import load_bundle
    from feddg.cli.predictions import Tally, as_csv, as_json_list
    from feddg.core.progress import say

    bundle = load_bundle(model)
    if point := asked_operating_point(bundle, positive, sensitivity, specificity):
        say(point.summary)
    tally = Tally(point, by_case=bool(group_column or group_pattern))
    columns = named_columns(path_column, group_column=group_column, group_pattern=group_pattern)
    rows = map(tally.row, bundle.stream(images, skip_unreadable=skip_unreadable, columns=columns))
    texts = as_json_list(rows) if as_json or (out and out.suffix.lower() == ".json") else as_csv(rows)
    if out:
        with replacing_own(out) as file:
            file.writelines(text.encode() for text in texts)
    else:
        for text in texts:
            typer.echo(text, nl=False)
    for remark in tally.remarks():
        say(remark)


def evaluate(
    model: Model,
    data: Data,
    as_json: AsJson = False,
    labelled: Labelled = None,
    subgroup_columns: SubgroupColumns = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    positive: Positive = None,
    path_column: PathColumn = None,
    domain_column: DomainColumn = None,
    label_column: LabelColumn = None,
    group_column: GroupColumn = None,
    group_pattern: GroupPattern = None,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Score a model on labelled images, against guessing and its estimate. Without labels, say what has moved."""
    from feddg.bundle.bundle import load_bundle
    from feddg.bundle.evaluate import as_text

    bundle = load_bundle(model)
    scores = bundle.evaluate(
        data,
        skip_unreadable=skip_unreadable,
        columns=named_columns(path_column, domain_column, label_column, group_column, group_pattern, subgroup_columns),
        labelled=labelled,
        operating_point=asked_operating_point(bundle, positive, sensitivity, specificity),
    )
    typer.echo(json_text(scores) if as_json else as_text(scores))


def explain(
    model: Model,
    images: Images,
    out: Annotated[Path, Option(help="The .png file to write.")],
    device: DeviceName = None,
) -> None:
    """Draw where the evidence for each image's label lies, or SAM's masks and the islands of agreement for CCNet."""
    from feddg.core.ledger import check_replaceable, replacing_own

    if out.suffix.lower() != ".png":
        raise FedDGError(f"--out must name a .png file, not {out}")
    _check_output(out, images)
    check_replaceable(out)
    from feddg.bundle.bundle import load_bundle

    figure = load_bundle(model).explain(images)
    with replacing_own(out) as file:
        figure.save(file, "png")


def export(model: Model, out: Annotated[Path, Option(help="The .onnx file to write.")]) -> None:
    """Write one ONNX file with the encoder, preprocessing, classes and calibration. It needs the extra `onnx`."""
    from feddg.bundle.bundle import load_bundle

    load_bundle(model).export(out)
    typer.echo(f"Wrote {out}, {out.stat().st_size / 1e6:,.1f} MB, and checked it under onnxruntime.")


def _check_output(out: Path, images: list[Path]) -> None:
    if out.resolve() in [image.resolve() for image in images]:
        raise FedDGError(f"{out} is one of the images or lists to read, and would be overwritten")


def asked_operating_point(
    bundle: "Bundle", positive: str | None, sensitivity: float | None, specificity: float | None
) -> "OperatingPoint | None":
    """Return the threshold that the options ask for, or else that of the model's own question, if it has one."""
    from feddg.bundle.calibrate import question_of
    from feddg.core.progress import say

    if asked := question_of(positive, sensitivity, specificity):
        return bundle.operating_point(asked.sensitivity, positive, specificity=asked.specificity)
    if bundle.question and bundle.question.threshold is None:
        say(f'This model has no threshold for "{bundle.question.positive}". `feddg calibrate` sets one.')
    return bundle.operating_point() if bundle.question and bundle.question.threshold is not None else None


def calibrate(
    model: Model,
    data: Data,
    out: Annotated[Path, Option(help="A new folder for the calibrated model.")],
    positive: Positive = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    prevalence: Prevalence = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Write a model whose temperature and threshold come from one site's own labelled images."""
    from feddg.bundle.bundle import load_bundle
    from feddg.core.text import wrapped

    sentences = load_bundle(model).calibrate(
        data,
        out,
        positive=positive,
        sensitivity=sensitivity,
        specificity=specificity,
        prevalence=prevalence,
        skip_unreadable=skip_unreadable,
        columns=named_columns(path_column, label_column=label_column),
    )
    typer.echo("\n".join([*map(wrapped, sentences), f"Model: {out}"]))


def adapt(
    model: Model,
    new_site: Annotated[Path, Argument(help="A folder of images, one of <class>/<image>, or a label file.")],
    out: Annotated[Path | None, Option(help="A new folder. By default MODEL's name with -adapted after it.")] = None,
    labelled: Labelled = None,
    share: Annotated[
        list[str] | None,
        Option(metavar="CLASS=SHARE", help="A class's known share of unlabelled images. The others divide the rest."),
    ] = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Write a model for one new site, from its unlabelled images or a few labelled ones."""
    from feddg.bundle.adapt import adapt as adapt_model

    out = out or Path(f"{model.resolve()}-adapted")
    columns = named_columns(path_column, label_column=label_column)
    shares = _shares(share or [])
    for sentence in adapt_model(
        model, new_site, out, labelled=labelled, columns=columns, skip_unreadable=skip_unreadable, shares=shares
    ):
        typer.echo(sentence)
    typer.echo(f"Model: {out}")


def _shares(given: list[str]) -> dict[str, float]:
    shares = {}
    for name, _, number in (each.rpartition("=") for each in given):
        try:
            share = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            share = None
        if share is None or not name or name in shares:
            raise FedDGError("give each --share once, as a class and its share, such as --share normal=0.9")
        shares[name] = share
    return shares


COMMANDS = (predict, evaluate, explain, export, adapt, calibrate)
