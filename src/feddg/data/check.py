"""Counts a data set, and names what would spoil a result."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from feddg.data.dataset import Dataset, Item
from feddg.data.images import UnreadableImage
from feddg.data.ingest import read_images
from feddg.data.scan import Listing
from feddg.data.split import SplitOptions, random_sides
from feddg.errors import FedDGError
from feddg.files import file_digest
from feddg.progress import say

_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Findings:
    # (domain, class) -> readable images
    counts: Counter[tuple[str, str]]
    problems: list[str]
    can_run: bool

    def totals(self, axis: int) -> dict[str, int]:
        """Per domain (0) or per class (1)."""
        totals: Counter[str] = Counter()
        for key, count in self.counts.items():
            totals[key[axis]] += count
        return dict(sorted(totals.items()))


def check_listing(listing: Listing) -> Findings:
    items, pictures, fatal = [], [], []
    truncated: list[str] = []
    for found, image in read_images(listing, truncated):
        if isinstance(image, UnreadableImage):
            fatal.append(f"cannot read {found.path}: {image.cause}")
            continue
        items.append(Item(found.path, found.domain, found.label, file_digest(found.file)))
        pictures.append(hashlib.sha256(image.tobytes() + str(image.size).encode()).hexdigest())
    fatal += obstacles(items)
    kept = [f"{path} is truncated, and is decoded as far as it goes" for path in truncated]
    problems = [*fatal, *listing.remarks, *kept, *weaknesses(items, pictures)]
    return Findings(Counter((item.domain, item.label) for item in items), problems, not fatal)


def check_runnable(dataset: Dataset, *, warn: bool) -> None:
    """Refuse data on which no domain can be left out. With `warn`, print what would weaken a result."""
    if len(dataset.domains) < 2:
        raise FedDGError(f"{dataset.name} has one domain, {dataset.domains[0]}, and leaving one out needs two or more")
    for obstacle in obstacles(dataset.items):
        raise FedDGError(f"{dataset.name}: {obstacle}")
    found = weaknesses(dataset.items, [item.sha256 for item in dataset.items]) if warn else []
    for weakness in found[:_MOST_WARNINGS]:
        say(f"warning: {weakness}")
    if len(found) > _MOST_WARNINGS:
        say(f"warning: `feddg check` lists {len(found) - _MOST_WARNINGS} more")


def obstacles(items: Sequence[Item]) -> list[str]:
    """Why no model could be trained."""
    if len(classes := {item.label for item in items}) < 2:
        return [f"a classifier needs two classes or more, and there is only {min(classes, default='none')}"]
    if "validation" not in random_sides(items, SplitOptions()):
        return ["no domain has two different images of one class, so nothing is left to validate on"]
    return []


def weaknesses(items: Sequence[Item], pictures: Sequence[str]) -> list[str]:
    """What a run survives but its reader should know. `pictures` identifies each item's content."""
    return [*_spellings(items), *_thin_classes(items), *_copies(items, pictures)]


def _spellings(items: Sequence[Item]) -> Iterator[str]:
    for kind, names in (("classes", {item.label for item in items}), ("domains", {item.domain for item in items})):
        alike = defaultdict(list)
        for name in sorted(names):
            bare = re.sub(r"[\s_-]|[.,;]$", "", unicodedata.normalize("NFKC", name).casefold())
            alike[re.sub(r"(?<=[a-z]{3})s$", "", bare)].append(name)
        for group in alike.values():
            for first, second in combinations(group, 2):
                yield f"{first!r} and {second!r} count as two {kind}, but look like one spelt two ways"


def _thin_classes(items: Sequence[Item]) -> Iterator[str]:
    contents = defaultdict(set)
    for item in items:
        contents[item.label, item.domain].add(item.sha256)
    domains = sorted({item.domain for item in items})
    for label in sorted({item.label for item in items}):
        if lacking := [domain for domain in domains if (label, domain) not in contents]:
            yield f"the class {label!r} is missing from {', '.join(lacking)}"
    for (label, domain), hashes in contents.items():
        if len(hashes) == 1:
            yield f"the class {label!r} is too small to split in {domain}: its one image is trained on, never validated"


def _copies(items: Sequence[Item], pictures: Sequence[str]) -> Iterator[str]:
    copies = defaultdict(list)
    for item, picture, side in zip(items, pictures, random_sides(items, SplitOptions()), strict=True):
        copies[picture].append((item, side))
    for group in copies.values():
        if len(group) == 1:
            continue
        if len({item.domain for item, _ in group}) > 1:
            harm = "in different domains, so a held-out score would count an image that was trained on"
        elif len({item.label for item, _ in group}) > 1:
            harm = "with different labels"
        elif len({side for _, side in group}) > 1:
            harm = "on both sides of the default split, which flatters source validation"
        else:
            harm = "and these duplicates stay on one side of the default split"
        paths = " and ".join(item.path for item, _ in group[:4]) + " ..." * (len(group) > 4)
        yield f"{paths} are the same image, {harm}"
