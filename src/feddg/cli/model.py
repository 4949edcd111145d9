"""The commands that use a trained model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from feddg.cli.common import AsJson, Data, DeviceName, Images, Model, Skip, json_text
from feddg.errors import FedDGError


def predict(
    model: Model,
    images: Images,
    out: Annotated[Path | None, Option(help="A .csv or .json file, in place of standard output.")] = None,
    as_json: AsJson = False,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Write a label and a confidence for each image, as CSV or JSON."""
    from feddg.files import csv_text
    from feddg.ownership import check_replaceable, replace_own

    if out and out.suffix.lower() not in (".csv", ".json"):
        raise FedDGError(f"--out must name a .csv or .json file, not {out}")
    if out:
        check_replaceable(out)
    from feddg.pipeline.predict import load_bundle

    predictions = load_bundle(model).predict(images, skip_unreadable=skip_unreadable)
    rows = [asdict(each) | {"confidence": round(each.confidence, 4)} for each in predictions]
    as_json = as_json or (out is not None and out.suffix.lower() == ".json")
    text = json_text(rows) + "\n" if as_json else csv_text([list(rows[0]), *(list(row.values()) for row in rows)])
    if out:
        replace_own(out, text.encode())
    else:
        typer.echo(text, nl=False)


def evaluate(
    model: Model, data: Data, as_json: AsJson = False, skip_unreadable: Skip = False, device: DeviceName = None
) -> None:
    """Score a model on labelled images. One site's <class>/<image> folder will do."""
    from feddg.pipeline.predict import load_bundle
    from feddg.progress import aligned

    scores = load_bundle(model).evaluate(data, skip_unreadable=skip_unreadable)
    if as_json:
        typer.echo(json_text(scores))
        return
    typer.echo(f"Accuracy: {scores['accuracy']:.2f}% of {scores['images']} images")
    for kind in ("class", "domain"):
        rows = [(name, f"{value:.1f}") for name, value in scores[f"per_{kind}"].items() if value is not None]
        if len(rows) > 1:
            typer.echo("\n".join(["", *aligned([(kind, "%"), *rows])]))


def explain(
    model: Model,
    images: Images,
    out: Annotated[Path, Option(help="The .png file to write.")],
    device: DeviceName = None,
) -> None:
    """Draw Grad-CAM for a CNN, or SAM's masks and the islands of agreement for CCNet."""
    import io

    from feddg.ownership import check_replaceable, replace_own
    from feddg.pipeline.predict import load_bundle

    if out.suffix.lower() != ".png":
        raise FedDGError(f"--out must name a .png file, not {out}")
    if out.resolve() in [image.resolve() for image in images]:
        raise FedDGError(f"{out} is one of the images, and would be overwritten")
    check_replaceable(out)
    content = io.BytesIO()
    load_bundle(model).explain(images).save(content, "png")
    replace_own(out, content.getvalue())


COMMANDS = (predict, evaluate, explain)
