"""The real data sets that the benchmarks use."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from feddg.core.files import work_directory
from feddg.data.builtin.catalog import BENCHMARKS
from feddg.data.builtin.download import obtain

SOURCES = ("art_painting", "cartoon", "photo")
# Sets with a real shift between sites, each a folder with a labels.csv, and each one's column of groups.
GROUP_COLUMNS = {
    "blood-cells": "",
    "skin-ham10000": "patient",
    "traffic-signs": "sign",
    "retinopathy": "patient",
    "cracks": "photo",
}


def pacs_slice(folder: Path, per_class: int, domains: Sequence[str] = SOURCES) -> Path:
    """Copy the first `per_class` images of each class of each domain, as <domain>/<class>/<image>."""
    groups = defaultdict(list)
    for found in obtain(BENCHMARKS["pacs"], work_directory()).images:
        if found.domain in domains:
            groups[folder / found.domain / found.label].append(found.file)
    for target, files in groups.items():
        target.mkdir(parents=True)
        for file in sorted(files)[:per_class]:
            shutil.copy(file, target)
    return folder
