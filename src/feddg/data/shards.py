"""Parquet files with the images inside, as Hugging Face keeps a data set, read by the names of their columns."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from feddg.data.columns import Columns, find_columns, named_by_user
from feddg.data.fetch import fetch_from_hub, hub_files
from feddg.data.groups import is_placeholder
from feddg.data.scan import Found, Listing, clean_name
from feddg.errors import FedDGError
from feddg.files import building, digest, file_digest, is_intact, read_json, seal, write_json
from feddg.progress import progress

HUB = "hf:"
_ADDRESS = re.compile(rf"{HUB}(?P<repository>[\w.-]+/(?P<name>[\w.-]+))(/(?P<folder>[^@]+))?(@(?P<revision>.+))?")
_ROWS, _FILES_IN_A_FOLDER = "rows.json", 1000


def fetch_shards(address: str) -> tuple[str, dict[str, Path]]:
    """The data set's name, and its files by their paths on the hub."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise FedDGError(f"cannot read {address}: write {HUB}owner/name, perhaps with /folder and @revision after it")
    files = hub_files(parts["repository"], parts["revision"] or "main")
    shards = [
        f for f in files if f.path.endswith(".parquet") and PurePosixPath(f.path).is_relative_to(parts["folder"] or ".")
    ]
    if not shards:
        raise FedDGError(f"{address} has no Parquet file. The hub converts most data sets: try @refs/convert/parquet")
    return parts["name"].lower(), {shard.path: fetch_from_hub(shard) for shard in shards}


def own_shards(path: Path) -> dict[str, Path]:
    """Those with images inside: the file itself, or those in the folder or just below it."""
    files = [*path.glob("[!.]*.parquet"), *path.glob("[!.]*/[!.]*.parquet")] if path.is_dir() else [path]
    shards = [file for file in files if file.suffix.lower() == ".parquet" and _image_columns(file)]
    return {file.relative_to(path if path.is_dir() else path.parent).as_posix(): file for file in shards}


def is_plain_shard(path: Path) -> bool:
    """One file of image, domain and label. It unpacks to folders, as an archive does, so a benchmark is known in it."""
    from pyarrow import parquet

    has_images = path.is_file() and path.suffix.lower() == ".parquet" and _image_columns(path) == ["image"]
    return has_images and set(parquet.read_schema(path).names) == {"image", "domain", "label"}


def list_shards(shards: Mapping[str, Path], columns: Columns, work: Path) -> Listing:
    """All their rows, whatever splits they are published in. The images are unpacked once, into `work`."""
    names = sorted(shards)
    key = digest([[name, file_digest(shards[name])] for name in names], columns.model_dump())
    if not is_intact(folder := work / "unpacked" / key[:16]):
        with building(folder) as fresh:
            rows: list[list[str | None]] = []
            for name in names:
                for content, row in progress(_rows(name, shards[name], columns), name, unit="image"):
                    (file := _file(fresh, len(rows))).parent.mkdir(exist_ok=True)
                    file.write_bytes(content)
                    rows.append(row)
            write_json(fresh / _ROWS, rows)
            seal(fresh)
    images = [
        Found(_file(folder, number), path, domain, label, group=group)
        for number, (path, domain, label, group) in enumerate(read_json(folder / _ROWS))
    ]
    if not images:
        raise FedDGError(f"{names[0]} has no rows")
    return Listing(images, groups_from="a column" if any(found.group for found in images) else None)


def _file(folder: Path, number: int) -> Path:
    return folder / str(number // _FILES_IN_A_FOLDER) / str(number)


def _image_columns(file: Path) -> list[str]:
    """None in a file that cannot be read, which is then named where it is read as a table."""
    from pyarrow import ArrowException, parquet, types

    try:
        schema = parquet.read_schema(file)
    except (ArrowException, OSError):
        return []
    return [field.name for field in schema if types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0]


def _rows(name: str, file: Path, columns: Columns) -> Iterator[tuple[bytes, list[str | None]]]:
    """Each image, with its path, domain, label and group."""
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file)
        roles = _roles(name, table.schema_arrow.names, _image_columns(file), columns)
        features = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
        spelt = {role: features.get("features", {}).get(column, {}).get("names") for role, column in roles.items()}
        batches = table.iter_batches(64, columns=sorted(set(roles.values())))
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image = row[roles["path"]] or {}
            domain, label, group = (_text(row.get(roles.get(r)), spelt.get(r)) for r in ("domain", "label", "group"))
            for kind, value in (("path", image.get("bytes")), ("domain", domain), ("label", label)):
                if not value:
                    raise FedDGError(f"row {number} of {name} has no {roles[kind]}: name a /folder that is labelled")
            path = f"{name}/{number}/{PurePosixPath(image.get('path') or 'image').name}"
            yield image["bytes"], [path, domain, label, None if is_placeholder(group) else group]
    except ArrowException as error:
        raise FedDGError(f"{name} is damaged, or is no Parquet file: {' '.join(str(error).split())}") from error


def _roles(name: str, header: Sequence[str], pictures: Sequence[str], columns: Columns) -> dict[str, str]:
    roles = {role: header[place] for role, place in find_columns(header, columns).items() if role != "split"}
    known = f"Its columns are {', '.join(header)}"
    for role, wanted in named_by_user(columns).items():
        if role not in roles:
            raise FedDGError(f"{name} has no column {wanted!r}. {known}")
    if not columns.path_column and len(pictures) == 1:
        roles["path"] = pictures[0]
    if roles.get("path") not in pictures:
        raise FedDGError(f"name the column of {name} that holds the images themselves with --path-column. {known}")
    if absent := next((role for role in ("domain", "label") if role not in roles), None):
        raise FedDGError(f"name the column of {name} that holds the {absent} with --{absent}-column. {known}")
    return roles


def _text(value: Any, names: Sequence[str] | None) -> str:
    """Empty for no value. The hub stores a class as a number, which is −1 where it is withheld."""
    if names and isinstance(value, int):
        value = names[value] if value in range(len(names)) else None
    return "" if value is None else clean_name(str(value)).strip()
