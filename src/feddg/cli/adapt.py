"""The command that adapts a model to a new site."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from feddg.cli.columns import LabelColumn, PathColumn, named_columns
from feddg.cli.common import DeviceName, Model, Skip


def adapt(
    model: Model,
    new_site: Annotated[Path, Argument(help="A folder of images, one of <class>/<image>, or a label file.")],
    out: Annotated[Path | None, Option(help="A new folder. By default MODEL's name with -adapted after it.")] = None,
    labelled: Annotated[
        bool | None, Option("--labelled/--unlabelled", help="By default labels are used if they are the model's.")
    ] = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    skip_unreadable: Skip = False,
    device: DeviceName = None,
) -> None:
    """Write a model for one new site, from its unlabelled images or a few labelled ones."""
    from feddg.pipeline.adapt import adapt as adapt_model

    out = out or Path(f"{model.resolve()}-adapted")
    columns = named_columns(path_column, label_column=label_column)
    for sentence in adapt_model(
        model, new_site, out, labelled=labelled, columns=columns, skip_unreadable=skip_unreadable
    ):
        typer.echo(sentence)
    typer.echo(f"Model: {out}")


COMMANDS = (adapt,)
