"""What the user says about a label file's columns, and about where the patient stands in a path."""

from collections.abc import Mapping

from feddg.options import Options, validated


class Columns(Options):
    """None leaves a column to be found by its usual headers."""

    path_column: str | None = None
    domain_column: str | None = None
    label_column: str | None = None
    # Empty for no groups at all.
    group_column: str | None = None
    # A regular expression, whose brackets or whole match name the group of a path.
    group_pattern: str | None = None


# As the commands and the public functions pass them on.
ColumnNames = Columns | Mapping[str, str | None] | None


def columns_of(names: ColumnNames) -> Columns:
    return names if isinstance(names, Columns) else validated(Columns, dict(names or {}), "columns")
