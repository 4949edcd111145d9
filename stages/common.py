"""Where the stages find one another's outputs, and how each is started."""

from collections.abc import Callable
from pathlib import Path

import typer

from feddg.errors import exit_on_error

PLAN = Path("plan")
IMAGES = Path("data/images")
SPLITS = Path("data/splits")
PARTS = Path("data/parts")
EVALUATED = Path("data/evaluated")
RUNS = Path("runs")
REPORTS = Path("reports")


def start(command: Callable[..., None]) -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(command)
    with exit_on_error():
        app()
