"""Lists a folder by its subfolders, by the label files in it, or by both."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from feddg.data.columns import Columns, named_by_user
from feddg.data.remarks import counted, printable, some
from feddg.data.scan import Listing, passed_over, place_files, sort_files
from feddg.data.sheets import SUFFIXES
from feddg.data.table import Table, check_sites, list_tables, read_tables
from feddg.errors import FedDGError

# Below the folder that holds all images: its own files, and those of each site's folder.
_LEVELS = 2


def list_file(file: Path, columns: Columns, *, one_site: bool) -> Listing:
    tables, remarks = read_tables(file, columns)
    listing = list_tables(tables, file.parent)
    if not one_site:
        check_sites(listing, tables)
    return replace(listing, remarks=remarks + listing.remarks)


def list_folder(folder: Path, columns: Columns, *, one_site: bool) -> Listing:
    """Subfolders that can be sites and classes are, unless a column is named. Label files then add the patients."""
    images, others = sort_files(folder)
    tables, remarks, unread = _read(_candidates(folder, images, others), columns)
    used = {table.sheet.file for table in tables}
    others = [file for file in others if file not in used]
    names = some([printable(file.relative_to(folder).as_posix()) for file in sorted(used)])
    placed, listed, refusal = None, None, None
    try:
        placed = place_files(folder, images, others, one_site=one_site)
    except FedDGError as error:
        refusal = error
    is_told = bool(named_by_user(columns))
    if not tables:
        if is_told:
            raise FedDGError(unread[0] if unread else f"a column is named, but {folder} holds no label file")
        if placed is None:
            raise FedDGError(". ".join([str(refusal), *unread[:1]]))
        return placed if _has_classes(placed) else replace(placed, readings=unread)
    try:
        listed = list_tables(tables, folder)
    except FedDGError as error:
        if is_told or not (placed and _has_classes(placed)):
            raise
        cause = printable(str(error).replace(f"{folder}{os.sep}", ""))
        return replace(placed, remarks=[*placed.remarks, f"the folders are read, and not {names}: {cause}"])
    if placed and not is_told and _has_classes(placed) and (_sites(placed) > 1 or _sites(listed) == 1):
        return _with_patients(placed, listed, names)
    if not one_site:
        check_sites(listed, tables)
    known = {found.file for found in listed.images}
    if unlisted := [printable(file.relative_to(folder).as_posix()) for file in images if file not in known]:
        remarks.append(f"{counted(len(unlisted), 'image')} not in {names}, and left out: {some(unlisted)}")
    remarks += [*passed_over([file.relative_to(folder) for file in others]), *listed.remarks]
    return replace(listed, remarks=remarks, readings=[f"Sites and classes are from {names}.", *unread])


def _candidates(folder: Path, images: Sequence[Path], others: Sequence[Path]) -> list[Path]:
    """An archive's top folder does not count as a level. A text file is a list only when it is given by name."""
    tops = {file.relative_to(folder).parts[0] for file in (*images, *others)}
    deepest = len(folder.parts) + _LEVELS + (len(tops) == 1)
    return [file for file in others if file.suffix.lower() in set(SUFFIXES) - {".txt"} and len(file.parts) <= deepest]


def _read(files: Sequence[Path], columns: Columns) -> tuple[list[Table], list[str], list[str]]:
    """The tables, remarks on them, and why each other file is none."""
    tables, remarks, unread = [], [], []
    for file in files:
        try:
            found, said = read_tables(file, columns)
        except FedDGError as error:
            unread.append(str(error))
        else:
            tables += found
            remarks += said
    return tables, remarks, unread


def _sites(listing: Listing) -> int:
    return len({found.domain for found in listing.images})


def _has_classes(listing: Listing) -> bool:
    """`<site>/images` gives one class, and `<site>/<patient>` none that two sites share."""
    sites_of_class = Counter(label for label, _ in {(found.label, found.domain) for found in listing.images})
    return len(sites_of_class) > 1 and max(sites_of_class.values()) >= min(_sites(listing), 2)


def _with_patients(placed: Listing, listed: Listing, names: str) -> Listing:
    rows = {found.file: found for found in listed.images}
    pairs = [(found, rows[found.file]) for found in placed.images if found.file in rows]
    several = _sites(listed) > 1
    differing = [
        found.path
        for found, row in pairs
        if found.label != row.label or (several and found.domain != row.domain) or row.side not in (None, found.side)
    ]
    remarks, advice = list(placed.remarks), "The folders count. To go by the file, give it, or add --label-column"
    if differing:
        what = f"{counted(len(differing), 'image')} with another site, class or split in {names} than by its folder"
        remarks.append(f"{what}: {some(differing)}. {advice}")
    if unlisted := [found.path for found in placed.images if found.file not in rows]:
        remarks.append(f"{counted(len(unlisted), 'image')} not in {names}: {some(unlisted)}. {advice}")
    if any(found.group for found in placed.images) or not any(row.group for _, row in pairs):
        return replace(placed, remarks=remarks)
    images = [replace(found, group=rows.get(found.file, found).group) for found in placed.images]
    return Listing(images, remarks, groups_from=f"{listed.groups_from or 'the column group'} of {names}")
