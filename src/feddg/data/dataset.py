"""An ingested data set on disk: a manifest, and one pixel store per image size."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feddg.core.files import digest, read_versioned
from feddg.core.schema import validated
from feddg.data.images.bit_depth import Scale
from feddg.data.originals import Originals
from feddg.errors import FedDGError

FORMAT = 3
MANIFEST = "manifest.jsonl"
SUMMARY = "dataset.json"


@dataclass(frozen=True)
class Item:
    path: str  # relative to the data's root, with forward slashes
    domain: str
    label: str
    sha256: str
    # train, crossval or test in a benchmark's published split, which is used on request
    published: str | None = None
    # The hash of the decoded picture, where `sha256` is that of the file.
    picture: str | None = None
    # A patient or scene of its domain, whose images stay on one side of a split.
    group: str | None = None
    # train, validation or test in the user's own split, which is always obeyed
    side: str | None = None
    # If its site has copies or near-copies of it: the least `sha256` among them all.
    copy_of: str | None = None
    # Another site that has a copy or near-copy of it. Such an image is left out of its own site's score.
    also_at: str | None = None
    # Its value in each column to score by.
    subgroups: Mapping[str, str] = field(default_factory=dict, hash=False)
    # In pixels, before it is resized. 0 where that was not recorded.
    width: int = 0
    height: int = 0


class Store(NamedTuple):
    """Names a pixel store."""

    size: int
    keep_aspect: bool = False
    # Whether it holds the originals from which training cuts crops of this size, and not squares.
    originals: bool = False

    @property
    def file(self) -> str:
        return f"{'originals' if self.originals else 'pixels'}-{self.size}{'-padded' if self.keep_aspect else ''}.uint8"


# A store, or a size that stands for both its squares and its originals.
Size = int | Store


class Dataset:
    """Row i of every pixel store is line i of the manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        summary = read_versioned(folder / SUMMARY, "data set", FORMAT)
        self.name: str = summary["name"]
        self.classes: list[str] = summary["classes"]
        self.domains: list[str] = summary["domains"]
        self.skipped: list[str] = summary["skipped"]
        self.truncated: list[str] = summary["truncated"]
        self.warnings: list[str] = summary.get("warnings", [])
        # The warnings without the names of files and patients.
        self.shared_warnings: list[str] = summary.get("shared_warnings", [])
        self.group_unit: str = summary.get("group_unit", "group")
        self.decoding: int = summary.get("decoding", 1)
        # One for each detector of each site. None if each image was scaled alone.
        self.scales: list[Scale] | None = None
        if summary.get("scales") is not None:
            self.scales = [validated(Scale, scale, file=folder / SUMMARY) for scale in summary["scales"]]
        self._differs_from_rule_1: bool = summary.get("differs_from_rule_1", False)

    @cached_property
    def items(self) -> list[Item]:
        with (self.folder / MANIFEST).open("rb") as lines:
            return [Item(**json.loads(line)) for line in lines]

    @cached_property
    def labels(self) -> np.ndarray:
        index = {name: number for number, name in enumerate(self.classes)}
        return np.array([index[item.label] for item in self.items])

    @cached_property
    def digest(self) -> str:
        """Return a hash of the contents, domains and labels, and of the decoding where images were scaled."""
        contents = [[item.domain, item.label, item.sha256] for item in self.items]
        if not (self.scales or self._differs_from_rule_1):
            return digest(contents)
        return digest(contents, self.decoding, *([scale.low, scale.high] for scale in self.scales or []))

    def pixels(self, size: int, keep_aspect: bool = False) -> np.ndarray:
        """Return uint8 [N, size, size, 3], memory-mapped."""
        path, shape = self.folder / Store(size, keep_aspect).file, (len(self.items), size, size, 3)
        if not path.is_file() or path.stat().st_size != np.prod(shape):
            raise FedDGError(f"the pixel store {path} is missing or cut short: delete {self.folder} and run again")
        return np.memmap(path, np.uint8, "r", shape=shape)

    def originals(self, size: int, keep_aspect: bool = False) -> Originals:
        return Originals(self.folder / Store(size, keep_aspect, originals=True).file, len(self.items))
