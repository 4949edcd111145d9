"""Where the stages find one another's outputs, and how each is started."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from feddg.errors import exit_on_error
from feddg.files import building

PLAN = Path("plan")
IMAGES = Path("data/images")
SPLITS = Path("data/splits")
PARTS = Path("data/parts")
EVALUATED = Path("data/evaluated")
RUNS = Path("runs")
REPORTS = Path("reports")


def leave_out(folder: Path) -> None:
    """The output of a stage that the profile does not need. DVC would warn of an empty folder."""
    with building(folder) as fresh:
        (fresh / "left-out").touch()


@contextmanager
def importing_torch() -> Iterator[None]:
    """The garbage collector would add a third to torch's import, in every stage."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def start(command: Callable[..., None]) -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(command)
    with exit_on_error():
        app()
