"""Splits each domain, class by class, into images to train on and images to validate on."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from feddg.data.dataset import Dataset, Item
from feddg.errors import FedDGError
from feddg.files import digest, read_versioned, write_json
from feddg.options import Options

FORMAT = 1

# domain -> train, validation or test -> rows of the manifest
Split = dict[str, dict[str, list[int]]]


class SplitOptions(Options):
    kind: Literal["random", "published"] = "random"
    validation: float = Field(0.2, gt=0, lt=1)
    seed: int = Field(0, ge=0)
    # What is scored of the held-out domain: all of it, or the part that it would not train on as a source.
    score: Literal["whole", "test"] = "whole"

    @property
    def name(self) -> str:
        return "published" if self.kind == "published" else f"random-{self.validation:g}-{self.seed}"


def make_split(dataset: Dataset, options: SplitOptions) -> Split:
    split: Split = {domain: {"train": [], "validation": [], "test": []} for domain in dataset.domains}
    sides = _published_sides(dataset) if options.kind == "published" else random_sides(dataset.items, options)
    for row, (item, side) in enumerate(zip(dataset.items, sides, strict=True)):
        split[item.domain][side].append(row)
    for parts in split.values():
        # PACS's test list is the whole domain. Only VLCS's published folders keep a third part back.
        whole = options.kind == "published"
        parts["test"] = parts["test"] or sorted(parts["validation"] + (parts["train"] if whole else []))
    return split


def scored_rows(split: Split, domain: str, options: SplitOptions) -> list[int]:
    parts = split[domain]
    return parts["test"] if options.score == "test" else sorted({row for rows in parts.values() for row in rows})


def write_split(path: Path, dataset: Dataset, split: Split) -> None:
    write_json(path, {"format": FORMAT, "data": dataset.digest, "domains": split})


def read_split(path: Path, dataset: Dataset) -> Split:
    stored = read_versioned(path, "split", FORMAT)
    if stored["data"] != dataset.digest:
        raise FedDGError(f"the split {path} was made from other images than those in {dataset.folder}")
    return stored["domains"]


def random_sides(items: Sequence[Item], options: SplitOptions) -> list[str]:
    """Ranked by a hash of seed and content, so that no domain's split depends on another, and copies stay together."""
    contents: dict[tuple[str, str], set[str]] = defaultdict(set)
    for item in items:
        contents[item.domain, item.label].add(item.sha256)
    validation: set[tuple[str, str]] = set()
    for (domain, _), hashes in contents.items():
        count = min(max(round(len(hashes) * options.validation), 1), len(hashes) - 1)
        ranked = sorted(hashes, key=lambda content: digest(options.seed, content))
        validation.update((domain, content) for content in ranked[:count])
    return ["validation" if (item.domain, item.sha256) in validation else "train" for item in items]


def _published_sides(dataset: Dataset) -> list[str]:
    for item in dataset.items:
        if item.published is None:
            raise FedDGError(
                f"split.kind is published, but no published split of {dataset.name} lists {item.path}. PACS needs its "
                "*_kfold.txt lists beside the images or in FEDDG_DATA/PACS-splits, and VLCS its train, crossval and "
                "test folders"
            )
    return ["validation" if item.published == "crossval" else str(item.published) for item in dataset.items]
