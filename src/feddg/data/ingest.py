"""Decodes every listed image once, into a manifest and pixel stores."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from feddg.data.dataset import FORMAT, MANIFEST, SUMMARY, Dataset, Item, pixels_name
from feddg.data.images import UnreadableImage, decode, to_square
from feddg.data.scan import Found, Listing
from feddg.errors import FedDGError
from feddg.files import building, file_digest, write_json
from feddg.progress import progress, say


def ingest(
    name: str, listing: Listing, sizes: Iterable[int], folder: Path, *, skip_unreadable: bool = False
) -> Dataset:
    skipped: list[str] = []
    truncated: list[str] = []
    classes: set[str] = set()
    domains: set[str] = set()
    for remark in listing.remarks:
        say(remark)
    with building(folder) as fresh, ExitStack() as files:
        manifest = files.enter_context((fresh / MANIFEST).open("w", encoding="utf-8"))
        stores = {size: files.enter_context((fresh / pixels_name(size)).open("wb")) for size in set(sizes)}
        for found, image in read_images(listing, truncated):
            if isinstance(image, UnreadableImage):
                if not skip_unreadable:
                    raise FedDGError(
                        f"cannot read the image {found.path}: {image.cause}. Mend it, or leave such images out with "
                        "--skip-unreadable (skip_unreadable in params.yaml). `feddg check` lists them all"
                    )
                say(f"Skipping {found.path}: {image.cause}")
                skipped.append(found.path)
                continue
            for size, store in stores.items():
                store.write(to_square(image, size).tobytes())
            item = Item(found.path, found.domain, found.label, file_digest(found.file), found.published)
            manifest.write(json.dumps(asdict(item), ensure_ascii=False) + "\n")
            classes.add(found.label)
            domains.add(found.domain)
        if not classes:
            raise FedDGError(f"none of the images of {name} can be read")
        summary = {"name": name, "classes": sorted(classes), "domains": sorted(domains)}
        write_json(fresh / SUMMARY, {"format": FORMAT, **summary, "skipped": skipped, "truncated": truncated})
    return Dataset(folder)


def read_images(listing: Listing, truncated: list[str]) -> Iterator[tuple[Found, Image.Image | UnreadableImage]]:
    """In the manifest's order. Truncated images that are kept are added to `truncated`."""
    ordered = sorted(listing.images, key=lambda found: (found.domain, found.label, found.path))
    for found in progress(ordered, "images", unit="image"):
        image = _try_decode(found.file, allow_truncated=False)
        if isinstance(image, UnreadableImage) and listing.keep_truncated:
            image = _try_decode(found.file, allow_truncated=True)
            truncated.append(found.path)
        yield found, image


def _try_decode(file: Path, *, allow_truncated: bool) -> Image.Image | UnreadableImage:
    try:
        return decode(file, allow_truncated=allow_truncated)
    except UnreadableImage as error:
        return error
