"""Settles each image's patient: by a pattern, by the folders or label file, or else by DICOM's own record."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from feddg.data.columns import Columns
from feddg.data.remarks import counted, some
from feddg.data.scan import Found, Listing
from feddg.data.signatures import is_dicom
from feddg.errors import FedDGError
from feddg.files import digest

_PLACEHOLDER = r"|[-?.]+|#?n/?a|nan|none|null|missing|unknown|anon(ymous|ymi[sz]ed)?|yes|no|true|false"


def is_placeholder(name: str) -> bool:
    """Whether it stands where a patient's name is not known."""
    return bool(re.fullmatch(_PLACEHOLDER, name, re.IGNORECASE))


def with_groups(listing: Listing, columns: Columns) -> Listing:
    if columns.group_pattern and columns.group_column:
        raise FedDGError("give --group-column or --group-pattern, not both")
    if columns.group_pattern:
        listing = _by_pattern(listing, columns.group_pattern)
    elif columns.group_column == "":
        return _regrouped(listing, [None] * len(listing.images), None)
    elif columns.group_column is None:
        listing = _without_doubtful(listing if any(found.group for found in listing.images) else _by_dicom(listing))
    groups = {(found.domain, found.group) for found in listing.images if found.group}
    if not (listing.groups_from and groups):
        return listing
    reading = f"{counted(len(groups), 'group')}, from {listing.groups_from}. A random split divides none of them."
    alone = [found.path for found in listing.images if not found.group]
    remark = f"{counted(len(alone), 'image')} in no group, and split one by one: {some(alone)}"
    return replace(listing, remarks=listing.remarks + [remark] * bool(alone), readings=[*listing.readings, reading])


def _regrouped(listing: Listing, groups: Sequence[str | None], source: str | None) -> Listing:
    images = [replace(found, group=group) for found, group in zip(listing.images, groups, strict=True)]
    return replace(listing, images=images, groups_from=source)


def _by_pattern(listing: Listing, pattern: str) -> Listing:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise FedDGError(f"the group pattern {pattern} is no regular expression: {error}") from error
    matches = [compiled.search(found.path) for found in listing.images]
    groups = [("/".join(filter(None, match.groups() or [match[0]])) or None) if match else None for match in matches]
    if not any(groups):
        raise FedDGError(f"the group pattern {pattern} matches no path. They are like {some([listing.images[0].path])}")
    return _regrouped(listing, groups, "the pattern")


def _by_dicom(listing: Listing) -> Listing:
    """By a hash, so that nothing that feddg writes or prints holds the identifier."""
    if not (files := [found for found in listing.images if is_dicom(found.file)]):
        return listing
    from feddg.data.dicom import patient_of

    groups = {}
    for found in files:
        if known := next((pair for pair in patient_of(found.file).items() if not is_placeholder(pair[1])), None):
            groups[found.file] = f"dicom-{digest(known)[:16]}"
    return _regrouped(listing, [groups.get(found.file) for found in listing.images], "DICOM's patient IDs")


def _without_doubtful(listing: Listing) -> Listing:
    """Groups that nobody asked for must not take a site's validation away, as one name for all patients would."""
    if not listing.groups_from:
        return listing
    cells: dict[tuple[str, str], list[Found]] = defaultdict(list)
    for found in listing.images:
        cells[found.domain, found.label].append(found)
    divisible = {site for (site, _), cell in cells.items() if len({found.group or found.path for found in cell}) > 1}
    if not (doubtful := {site for (site, _), cell in cells.items() if len(cell) > 1} - divisible):
        return listing
    remark = (
        f"groups from {listing.groups_from} are not used at {some(sorted(doubtful), most=10)}, where no class would "
        "have two. To use them all the same, give --group-column or --group-pattern"
    )
    groups = [None if found.domain in doubtful else found.group for found in listing.images]
    return replace(_regrouped(listing, groups, listing.groups_from), remarks=[*listing.remarks, remark])
