"""Finds the images in folders of `<domain>/<class>/<image>`, passing over litter."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from feddg.data.images import SUFFIXES
from feddg.errors import FedDGError

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "ehthumbs.db", "@eadir", "$recycle.bin", "icon\r"}
_LITTER |= {"system volume information", "lost+found"}
# Pictures that the decoder cannot read. They are listed, so that they stop a run and do not vanish from it.
_OTHER_PICTURES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".ppm", ".pgm"}


@dataclass(frozen=True)
class Found:
    file: Path
    path: str
    domain: str
    label: str
    published: str | None = None


@dataclass
class Listing:
    images: list[Found]
    # Worth telling the user, but no reason to stop.
    remarks: list[str] = field(default_factory=list)
    keep_truncated: bool = False


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def clean_name(name: str) -> str:
    """One spelling for a name that macOS and other systems store differently."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_litter(entry.name) and entry.is_dir())


def image_files(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """At any depth, in order of name. Links are followed, short of a loop."""
    if (real := folder.resolve()) in _above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: clean_name(entry.name)):
        if is_litter(entry.name):
            continue
        if entry.is_dir():
            yield from image_files(Path(entry), _above | {real})
        elif Path(entry).suffix.lower() in SUFFIXES | _OTHER_PICTURES:
            yield Path(entry)


def scan_folder(folder: Path, *, one_site: bool = False) -> Listing:
    """The last two folders above each image are its domain and class. With `one_site`, the class alone may do."""
    files = {file: tuple(map(clean_name, file.relative_to(folder).parts)) for file in image_files(folder)}
    if not files:
        raise FedDGError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))})")
    depths = [len(parts) for parts in files.values()]
    depth = max(set(depths), key=lambda depth: (depths.count(depth), depth))
    if depth < (2 if one_site else 3):
        layout = "<class>/<image>" if one_site else "<domain>/<class>/<image>, with two domains or more"
        raise FedDGError(f"{folder} is not laid out as {layout}: it has {'/'.join(next(iter(files.values())))}")
    example = next(parts for parts in files.values() if len(parts) == depth)
    wrapper = example[: max(depth - 3, 0)]
    images, stray = [], []
    for file, parts in files.items():
        if len(parts) <= len(wrapper) + 1:
            stray.append("/".join(parts))
        elif len(parts) != depth or parts[: len(wrapper)] != wrapper:
            raise FedDGError(
                f"in {folder}, {'/'.join(parts)} and {'/'.join(example)} do not fit one <domain>/<class>/<image> layout"
            )
        else:
            domain = parts[-3] if depth > 2 else clean_name(folder.resolve().name)
            images.append(Found(file, "/".join(parts[len(wrapper) :]), domain, parts[-2]))
    return Listing(images, [f"{path} is in no class folder, and is left out" for path in stray])
