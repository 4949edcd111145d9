"""The options that name a label file's columns, for every command that reads data."""

from typing import Annotated

from typer import Option

PathColumn = Annotated[str | None, Option("--path-column", help="The label file's column of images; path.")]
DomainColumn = Annotated[str | None, Option("--domain-column", help="Its column of sites; domain or site.")]
LabelColumn = Annotated[str | None, Option("--label-column", help="Its column of classes; label.")]
GroupColumn = Annotated[
    str | None, Option("--group-column", help="Its column of patients; group or patient. '' for no groups.")
]
GroupPattern = Annotated[
    str | None, Option("--group-pattern", help=r"A regular expression that finds the patient in a path, as '(P\d+)_'.")
]


def named_columns(
    path_column: str | None = None,
    domain_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
) -> dict[str, str | None]:
    return {
        "path_column": path_column,
        "domain_column": domain_column,
        "label_column": label_column,
        "group_column": group_column,
        "group_pattern": group_pattern,
    }
