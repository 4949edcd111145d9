from typing import Annotated

import typer

from feddg.files import read_json
from stages.common import EVALUATED, PLAN, REPORTS, start


def tables(show: Annotated[bool, typer.Option("--show", help="Only print the summary.")] = False) -> None:
    """Render the profile's records as Markdown, LaTeX, CSV and one HTML page."""
    from feddg.pipeline.report import profile_series, write_profile_report
    from feddg.reporting.formats import plain_text
    from feddg.reporting.tables import summary_tables

    plan = read_json(PLAN / "report.json")
    folder, kept = REPORTS / plan["profile"], EVALUATED / plan["profile"]
    series = profile_series(folder, plan, kept)
    if show:
        typer.echo("\n\n".join(map(plain_text, summary_tables(series))))
    else:
        write_profile_report(folder, plan, series, kept)
    typer.echo(f"\nTables: {folder / 'tables.md'}\nReport: {folder / 'index.html'}")


if __name__ == "__main__":
    start(tables)
