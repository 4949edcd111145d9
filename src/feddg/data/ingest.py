"""Decodes every listed image once, into a manifest and pixel stores."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from PIL import Image

from feddg.core.files import building, file_digest, write_file, write_json
from feddg.core.progress import progress, say
from feddg.data.checks.copies import FINGERPRINTS, mark_copies
from feddg.data.checks.near_copies import fingerprint
from feddg.data.checks.notes import Notes
from feddg.data.checks.weaknesses import weaknesses
from feddg.data.dataset import FORMAT, MANIFEST, SUMMARY, Dataset, Item, Size, Store
from feddg.data.images.bit_depth import Scale
from feddg.data.images.decode import DECODING, UnreadableImage, decode_in_detail, picture_hash, to_square
from feddg.data.images.site_scales import site_scales
from feddg.data.listing.files import Found, Listing
from feddg.data.originals import stored_original
from feddg.errors import FedDGError


def ingest(
    name: str,
    listing: Listing,
    sizes: Iterable[Size],
    folder: Path,
    *,
    skip_unreadable: bool = False,
    private: bool = False,
) -> Dataset:
    """Write the data set into `folder`, and print its warnings.

    With `private`, each image is scaled alone, since differential privacy lets no image change another's pixels.
    """
    for reading in listing.readings:
        say(reading)
    notes = Notes()
    scales = None if private else ()
    images = read_images(in_manifest_order(listing), skip_unreadable=skip_unreadable, scales=scales, notes=notes)
    with building(folder) as fresh:
        items, fingerprints = manifest_items(_stored(images, sizes, fresh), listing.built_in)
        warnings = [*notes.warnings(), *weaknesses(items, fingerprints)]
        for warning in warnings:
            # A benchmark stays as its papers have it, so there is nothing for its user to mend.
            say(f"Of {name} as published: {warning.summary}" if listing.built_in else f"warning: {warning}")
        if not items:
            raise FedDGError(f"none of the images of {name} can be read")
        write_file(fresh / MANIFEST, "".join(json.dumps(asdict(item), ensure_ascii=False) + "\n" for item in items))
        write_file(fresh / FINGERPRINTS, b"".join(fingerprints[str(item.picture)] for item in items))
        summary = {
            "format": FORMAT,
            "name": name,
            "classes": sorted({item.label for item in items}),
            "domains": sorted({item.domain for item in items}),
            "skipped": notes.skipped,
            "truncated": notes.truncated,
            "warnings": list(map(str, warnings)),
            "shared_warnings": [warning.summary for warning in warnings],
            "group_unit": listing.group_unit,
            "decoding": DECODING,
            "scales": None if private else [scale.model_dump() for scale in notes.scales],
        }
        write_json(fresh / SUMMARY, summary)
    return Dataset(folder)


def add_stores(dataset: Dataset, listing: Listing, stores: Iterable[Store]) -> None:
    """Decode the data set's images once more, into further pixel stores."""
    kept = {(item.domain, item.path) for item in dataset.items}
    listing = replace(listing, images=[found for found in listing.images if (found.domain, found.path) in kept])
    images = read_images(in_manifest_order(listing), scales=None if dataset.scales is None else (), notes=Notes())
    deque(_stored(images, stores, dataset.folder), maxlen=0)


def _stores(sizes: Iterable[Size]) -> set[Store]:
    stores: set[Store] = set()
    for size in sizes:
        stores |= {Store(size), Store(size, originals=True)} if isinstance(size, int) else {Store(*size)}
    return stores


def in_manifest_order(listing: Listing) -> Listing:
    return replace(listing, images=sorted(listing.images, key=lambda found: (found.domain, found.label, found.path)))


def manifest_items(images: Iterable[tuple[Found, Image.Image]], built_in: bool) -> tuple[list[Item], dict[str, bytes]]:
    """Return each image's line of the manifest, and the fingerprints by the pictures' hashes."""
    items, fingerprints = [], {}
    for found, image in images:
        content, picture = file_digest(found.file), picture_hash(image)
        fingerprints[picture] = fingerprint(image)
        items.append(
            Item(
                found.path,
                found.domain,
                found.label,
                content,
                found.published,
                picture,
                found.group,
                found.side,
                subgroups=found.subgroups,
                width=image.width,
                height=image.height,
            )
        )
    return items if built_in else mark_copies(items, fingerprints), fingerprints


def _stored(
    images: Iterable[tuple[Found, Image.Image]], sizes: Iterable[Size], folder: Path
) -> Iterator[tuple[Found, Image.Image]]:
    """Yield the images, and write each into the pixel store of every size."""
    with ExitStack() as files:
        stores = {store: files.enter_context((folder / store.file).open("wb")) for store in _stores(sizes)}
        for found, image in images:
            for (size, keep_aspect, originals), file in stores.items():
                if originals:
                    file.write(stored_original(image, size, keep_aspect))
                else:
                    file.write(to_square(image, size, keep_aspect).tobytes())
            yield found, image


def read_images(
    listing: Listing,
    *,
    skip_unreadable: bool = False,
    decoding: int = DECODING,
    scales: Sequence[Scale] | None = (),
    notes: Notes,
) -> Iterator[tuple[Found, Image.Image]]:
    """Yield the images in the listing's order.

    `scales` are those that a model knows, and a site that none fits is measured first. With None, each image is
    scaled alone.
    """
    notes.begin(listing)
    # An image of no site may be from any.
    by_site = defaultdict[str, list[Scale]](list, {"": list(scales or [])})
    if decoding >= 3 and scales is not None:
        notes.scales = site_scales(listing.images, scales)
    for scale in notes.scales:
        by_site[scale.site].append(scale)
    read = partial(
        read_image, skip_unreadable=skip_unreadable, decoding=decoding, keep_truncated=listing.keep_truncated
    )
    for found in progress(listing.images, "images", unit="image"):
        if (image := read(found, notes, scales=by_site[found.domain])) is not None:
            yield found, image


def read_image(
    found: Found,
    notes: Notes,
    *,
    skip_unreadable: bool = False,
    decoding: int = DECODING,
    scales: Sequence[Scale] = (),
    keep_truncated: bool = False,
) -> Image.Image | None:
    """Return the image, or None if it is skipped."""
    try:
        decoded = decode_in_detail(found.file, decoding=decoding, scales=scales, keep_truncated=keep_truncated)
    except UnreadableImage as error:
        if not skip_unreadable:
            raise FedDGError(
                f"cannot read the image {found.path}: {error.cause}. Mend it, or leave such images out with "
                "--skip-unreadable (skip_unreadable in params.yaml). `feddg check` lists them all"
            ) from error
        notes.skip(found, error.cause)
        return None
    notes.read(found, decoded)
    return decoded.image
