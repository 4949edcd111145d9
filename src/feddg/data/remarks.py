"""Wording for warnings that stay short, however many files they are about."""

from collections.abc import Sequence
from dataclasses import dataclass, field

MOST_NAMED = 3
_LONGEST_NAME = 400


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Sequence[str], separator: str = ", ", most: int = MOST_NAMED) -> str:
    """The first few on one line, and how many more there are."""
    shown = [name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..." for name in names[:most]]
    text = separator.join(shown + [f"and {len(names) - most:,} more"] * (len(names) > most))
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


@dataclass(frozen=True)
class Weakness:
    """All cases of one kind, each a sentence."""

    cases: list[str]
    summary: str = ""
    names_patients: bool = False

    def __str__(self) -> str:
        return f"{self.summary}: " * bool(self.summary) + some(self.cases, "; ")

    def to_share(self) -> str:
        """As records and reports hold it."""
        return f"{self.summary}: `feddg check` names them" if self.names_patients else str(self)

    def further_cases(self) -> list[str]:
        """Those that the warning counts but does not name."""
        return self.cases[MOST_NAMED:]


@dataclass
class Tally:
    """Counts names, and keeps only those that a warning has room for."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, name: str) -> None:
        self.count += 1
        self.first += [name] * (self.count <= MOST_NAMED)

    def __str__(self) -> str:
        return some(self.first) + f", and {self.count - MOST_NAMED:,} more" * (self.count > MOST_NAMED)


def printable(name: str) -> str:
    """Bytes of a file name that are not UTF-8 become escapes such as `\\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
