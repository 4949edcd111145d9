"""Lists the images that label files name, with their sites, classes, patients and sides. Every cell stays text."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from feddg.data.columns import HEADERS, Columns, find_columns, header_key, named_by_user
from feddg.data.groups import is_placeholder
from feddg.data.locate import SHORTENED_NUMBER, Locator
from feddg.data.remarks import counted, some
from feddg.data.scan import Found, Listing, clean_name
from feddg.data.sheets import HEADER_WITHIN, Row, Sheet, read_sheets
from feddg.data.sides import not_sites, side_named
from feddg.data.signatures import is_dicom
from feddg.errors import FedDGError

_FAILED_FORMULA = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)")
_ASIDE = re.compile(r"^labels?[-_ ]+|[-_ ]+(labels?|metadata|annotations)$", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A sheet, from its header down."""

    sheet: Sheet
    header: list[str]
    # role -> column
    positions: dict[str, int]
    rows: list[Row]

    def by_role(self) -> Iterator[tuple[int, dict[str, str]]]:
        if twice := next((self.header[at] for at in self.positions.values() if self._has_twin(at)), None):
            raise FedDGError(f"{self.sheet} has two columns named {twice.lower()}")
        header = [name.lower() for name in self.header]
        for line, cells in self.rows:
            if any(cells[len(header) :]):
                raise FedDGError(
                    f"line {line} of {self.sheet} has more cells than the header: quote any that holds a delimiter"
                )
            if [cell.lower() for cell in cells] != header:
                padded = cells + [""] * len(header)
                yield line, {role: padded[position] for role, position in self.positions.items()}

    def _has_twin(self, position: int) -> bool:
        return [name.lower() for name in self.header].count(self.header[position].lower()) > 1


class NoHeader(FedDGError):
    """The file is a table, but none of images."""


def read_tables(
    file: Path, columns: Columns, needed: Collection[str] = ("path", "label")
) -> tuple[list[Table], list[str]]:
    """The sheets that have the columns, and a remark on the others. The header is the first row to name them."""
    needed = [role for role in HEADERS if role in needed or role in named_by_user(columns)]

    def is_header(cells: list[str]) -> bool:
        return find_columns(cells, columns).keys() >= set(needed)

    tables, others = [], []
    for sheet in read_sheets(file, lambda rows: any(is_header(cells) for _, cells in rows)):
        for at, (_, cells) in enumerate(sheet.rows[:HEADER_WITHIN]):
            if is_header(cells):
                tables.append(Table(sheet, cells, find_columns(cells, columns), sheet.rows[at + 1 :]))
                break
        else:
            others.append(sheet)
    if not tables:
        raise _no_header(file, [cells for sheet in others for _, cells in sheet.rows[:20]], columns, needed)
    unread = f"{counted(len(others), 'sheet')} of {clean_name(file.name)} without the columns, and left out"
    return tables, [f"{unread}: {some([str(sheet.title) for sheet in others], most=20)}"] * bool(others)


def list_tables(tables: Sequence[Table], root: Path) -> Listing:
    """Paths start at each file's folder, and are given back from `root`."""
    defaults = _sites_and_sides(tables, root)
    rows = [
        [(line, default | cells) for line, cells in table.by_role()]
        for table, default in zip(tables, defaults, strict=True)
    ]
    sites = {clean_name(cells["domain"]) for each in rows for _, cells in each}
    locators = {table.sheet.file.parent: Locator(table.sheet.file.parent, sites) for table in tables}
    images: dict[Path, tuple[Sheet, int, Found]] = {}
    listing = Listing([])
    for table, lines in zip(tables, rows, strict=True):
        sheet, repeats = table.sheet, []
        group_header = table.header[table.positions["group"]] if "group" in table.positions else "group"
        for line, cells in lines:
            if header_key(group_header) != "group" and is_placeholder(cells["group"]):
                del cells["group"]
            for found in _found(sheet, line, cells, locators[sheet.file.parent], root):
                first_sheet, first_line, first = images.setdefault(found.file, (sheet, line, found))
                if first is not found:
                    both = (
                        f"lines {first_line} and"
                        if first_sheet is sheet
                        else f"line {first_line} of {first_sheet} and line"
                    )
                    _check_agreement(first, found, f"{both} {line} of {sheet}")
                    repeats.append(f"line {line} repeats line {first_line}")
        name = clean_name(sheet.file.name)
        listing.remarks += _unused_columns(table)
        if repeats := list(dict.fromkeys(repeats)):
            listing.remarks.append(f"{counted(len(repeats), 'line')} of {name} left out: {some(repeats)}")
        if short := [str(line) for line, cells in lines if SHORTENED_NUMBER.fullmatch(cells.get("group", ""))]:
            listing.remarks.append(
                f"a spreadsheet has shortened long numbers in the column {some([group_header])} of {name}, so "
                f"different patients may count as one: lines {some(short)}"
            )
        if header_key(group_header) != "group":
            listing.groups_from = f"the column {some([group_header])}"
    listing.images = [found for *_, found in images.values()]
    if not listing.images:
        raise FedDGError(f"{tables[0].sheet.file} lists no images")
    return listing


def check_sites(listing: Listing, tables: Sequence[Table]) -> None:
    """For a run, which needs several."""
    domains, first = {found.domain for found in listing.images}, tables[0]
    if len(domains) > 1 and all(map(side_named, domains)):
        raise FedDGError(f"in {first.sheet}, {not_sites(domains)}")
    if len(domains) == 1 and "domain" not in first.positions:
        raise FedDGError(
            f"{first.sheet} has no column domain or site, only {some([*filter(None, first.header)], most=20)}. Name "
            "the column of sites with --domain-column, or give a folder with one label file for each site"
        )


def read_list(file: Path, columns: Columns) -> Listing:
    """Images to predict, in the file's order. It needs paths alone, and a file of nothing else needs no header."""
    columns = Columns(path_column=columns.path_column, group_column="")
    try:
        tables, remarks = read_tables(file, columns, ["path"])
    except NoHeader:
        tables, remarks = [Table(sheet, ["path"], {"path": 0}, sheet.rows) for sheet in read_sheets(file, bool)], []
        if columns.path_column or any(any(cells[1:]) for table in tables for _, cells in table.rows):
            raise
    rows = [(table.sheet, line, cells) for table in tables for line, cells in table.by_role()]
    locator = Locator(file.parent, {cells.get("domain", "") for *_, cells in rows})
    images = []
    for sheet, line, cells in rows:
        files = _located(sheet, line, {"path": cells["path"]}, locator, cells.get("domain", ""))
        names = [cells["path"]] if len(files) == 1 else [_from(file.parent, image) for image in files]
        images += [Found(image, name, "", "") for image, name in zip(files, names, strict=True)]
    return Listing(images, remarks)


def _sites_and_sides(tables: Sequence[Table], root: Path) -> list[dict[str, str]]:
    """For those without such columns. A site is named by what sets its table apart: folder, else file, else sheet."""
    if len(tables) == 1 and tables[0].sheet.file.parent == root:
        return [{"domain": tables[0].sheet.file.stem}]
    sheets = [table.sheet for table in tables]
    places = [(each.file.parent.resolve().name, _ASIDE.sub("", each.file.stem), each.title or "") for each in sheets]
    varying = [level for level in range(3) if len({place[level] for place in places}) > 1]
    defaults = []
    for place in places:
        names = [place[level] for level in varying]
        split = next(filter(side_named, names), "")
        defaults.append({"domain": next((name for name in names if not side_named(name)), place[0]), "split": split})
    return defaults


def _found(sheet: Sheet, line: int, cells: dict[str, str], locator: Locator, root: Path) -> Iterator[Found]:
    domain, label, group = (clean_name(cells.get(role, "")) for role in ("domain", "label", "group"))
    files = _located(sheet, line, {role: cells[role] for role in ("path", "domain", "label")}, locator, domain)
    side = side_named(split := cells.get("split", ""))
    if split and not side:
        raise FedDGError(
            f"line {line} of {sheet} has the split {split!r}: write train, validation or test, leave the cell empty "
            "for a random side, or rename the column to have it ignored"
        )
    for file in files:
        # The images of a row's folder belong together. DICOM knows better, since a patient may have several.
        folder = f"{sheet.file.parent.name}/{cells['path']}" if len(files) > 1 and not is_dicom(file) else None
        yield Found(file, _from(root, file), domain, label, group=group or folder, side=side)


def _located(sheet: Sheet, line: int, needed: dict[str, str], locator: Locator, site: str) -> list[Path]:
    for role, cell in needed.items():
        if not cell or _FAILED_FORMULA.fullmatch(cell):
            raise FedDGError(f"line {line} of {sheet} has no {role}" + f", but {cell}" * bool(cell))
    try:
        return locator.files(needed["path"].replace("\\", "/"), site)
    except FedDGError as error:
        raise FedDGError(f"line {line} of {sheet} names {error}") from error


def _from(root: Path, file: Path) -> str:
    return clean_name((file.relative_to(root) if file.is_relative_to(root) else file).as_posix())


def _check_agreement(first: Found, again: Found, lines: str) -> None:
    if (first.domain, first.label) != (again.domain, again.label):
        raise FedDGError(f"{lines} give {again.path} different domains or labels")
    if (first.side, first.group) != (again.side, again.group):
        raise FedDGError(f"{lines} give {again.path} different splits or groups")


def _unused_columns(table: Table) -> list[str]:
    filled = {number for _, cells in table.rows for number, cell in enumerate(cells) if cell}
    unused = [table.header[at] or f"column {at + 1}" for at in sorted(filled - set(table.positions.values()))]
    if not unused:
        return []
    advice = ". If one names a patient or slide, give it as --group-column" * ("group" not in table.positions)
    name = clean_name(table.sheet.file.name)
    return [f"{counted(len(unused), 'column')} of {name} not used: {some(unused, most=20)}{advice}"]


def _no_header(file: Path, rows: list[list[str]], columns: Columns, needed: list[str]) -> NoHeader:
    """The widest row that knows the most columns is the likeliest to be meant as one."""
    best = max(rows, key=lambda cells: (len(find_columns(cells, columns)), sum(map(bool, cells))), default=[])
    lacking, named = [role for role in needed if role not in find_columns(best, columns)], named_by_user(columns)
    wanted = " and ".join(repr(named.get(role, role)) for role in lacking)
    flags = " and ".join(f"--{role}-column" for role in lacking)
    seen = f"It has {some([*filter(None, best)], most=20)}: say which to read with {flags}" if best else "It is empty"
    return NoHeader(f"{file} has no header row with the {'column' + 's' * (len(lacking) > 1)} {wanted}. {seen}")
