"""What a run survives but its reader should know: doubtful names, thin classes, and leaks."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from feddg.data.dataset import Item
from feddg.data.remarks import MOST_NAMED, counted, some
from feddg.data.sides import side_names
from feddg.data.split import SplitOptions, random_sides


@dataclass(frozen=True)
class Weakness:
    """All cases of one kind, each a sentence."""

    cases: list[str]
    summary: str = ""

    def __str__(self) -> str:
        return f"{self.summary}: " * bool(self.summary) + some(self.cases, "; ")

    def further_cases(self) -> list[str]:
        """Those that the warning counts but does not name."""
        return self.cases[MOST_NAMED:]


def weaknesses(items: Sequence[Item]) -> list[Weakness]:
    sides = random_sides(items, SplitOptions())
    kinds = (_spellings(items), _names_of_sides(items), _missing_classes(items), _thin_classes(items, sides))
    found = [*(Weakness(list(cases)) for cases in kinds), _divided_groups(items, sides), *_copies(items, sides)]
    return [weakness for weakness in found if weakness.cases]


def _spellings(items: Sequence[Item]) -> Iterator[str]:
    for kind, names in (("classes", {item.label for item in items}), ("domains", {item.domain for item in items})):
        alike = defaultdict(list)
        for name in sorted(names):
            bare = re.sub(r"[\s_-]|[.,;]$", "", unicodedata.normalize("NFKC", name).casefold())
            alike[re.sub(r"(?<=[a-z]{3})s$", "", bare)].append(name)
        for group in alike.values():
            for first, second in combinations(group, 2):
                yield f"{first!r} and {second!r} count as two {kind}, but look like one spelt two ways"


def _names_of_sides(items: Sequence[Item]) -> Iterator[str]:
    for kind, names in (("classes", {item.label for item in items}), ("sites", {item.domain for item in items})):
        if len(sides := side_names(names)) > 1:
            yield f"{', '.join(sides)} count as {kind}, but look like parts of a split"


def _missing_classes(items: Sequence[Item]) -> Iterator[str]:
    cells = {(item.label, item.domain) for item in items}
    labels, domains = sorted({label for label, _ in cells}), sorted({domain for _, domain in cells})
    if len(cells) == len(labels) and len(domains) > 1:
        yield "no two sites share a class: if this is one site's <class>/<patient>, list its images in a CSV file"
    for label in labels:
        if lacking := [domain for domain in domains if (label, domain) not in cells]:
            yield f"the class {label!r} is missing from {some(lacking, most=10)}"


def _thin_classes(items: Sequence[Item], sides: Sequence[str]) -> Iterator[str]:
    cells = defaultdict(list)
    for item, side in zip(items, sides, strict=True):
        cells[item.label, item.domain].append((item, side))
    for (label, domain), members in cells.items():
        present = {side for _, side in members}
        if any(item.side for item, _ in members):
            for side in sorted({"train", "validation"} - present):
                yield f"the data's own split gives the class {label!r} no {side} image in {domain}"
        elif "validation" not in present:
            yield f"the class {label!r} is too small to split in {domain}: it is trained on, never validated"


def _divided_groups(items: Sequence[Item], sides: Sequence[str]) -> Weakness:
    groups = defaultdict(set)
    for item, side in zip(items, sides, strict=True):
        if item.group:
            groups[item.domain, item.group].add(side)
    cases = [
        f"{group} of {domain} is in {' and '.join(sorted(present))}"
        for (domain, group), present in groups.items()
        if len(present) > 1
    ]
    return Weakness(cases, f"the data's own split divides {counted(len(cases), 'group')}, which flatters its scores")


def _copies(items: Sequence[Item], sides: Sequence[str]) -> Iterator[Weakness]:
    copies = defaultdict(list)
    for item, side in zip(items, sides, strict=True):
        copies[item.picture].append((item, side))
    by_harm = defaultdict(list)
    for same in copies.values():
        if len(same) == 1:
            continue
        if len({item.domain for item, _ in same}) > 1:
            harm = "in different domains, so a held-out score counts images that were trained on"
        elif len({item.label for item, _ in same}) > 1:
            harm = "with different labels"
        elif len({side for _, side in same}) > 1:
            harm = "on both sides of the default split, which flatters source validation"
        else:
            harm = "with duplicates that stay on one side of the default split"
        paths = " and ".join(item.path for item, _ in same[:4]) + " ..." * (len(same) > 4)
        by_harm[harm].append(f"{paths} are the same image")
    for harm, cases in by_harm.items():
        yield Weakness(cases, f"{counted(len(cases), 'picture')} {harm}")
