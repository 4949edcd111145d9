"""Unpacks zip and tar archives, and Hugging Face's parquet files."""

import io
import json
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from feddg.data.scan import is_litter
from feddg.errors import FedDGError
from feddg.files import building, digest, file_digest
from feddg.progress import progress

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".parquet")
MAX_BYTES = 500 * 10**9
MAX_FILES = 5_000_000

Member = tuple[str, int, IO[bytes]]


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(SUFFIXES)


def unpack(archives: Sequence[Path], work: Path) -> Path:
    """The folder, under `work`, that holds what is in `archives`. It appears whole or not at all."""
    folder = work / "unpacked" / digest([file_digest(archive) for archive in archives])[:16]
    if not folder.exists():
        with building(folder) as fresh:
            for archive in archives:
                try:
                    _extract(archive, fresh / archive.name.partition(".")[0] if len(archives) == 1 else fresh)
                except (
                    zipfile.BadZipFile,
                    tarfile.TarError,
                    EOFError,
                    zlib.error,
                    lzma.LZMAError,
                    ValueError,
                ) as error:
                    cause = str(error).splitlines()[0].rstrip(":")
                    raise FedDGError(f"the archive {archive} is damaged or incomplete: {cause}") from error
    return next(folder.iterdir()) if len(archives) == 1 and any(folder.iterdir()) else folder


def _extract(archive: Path, folder: Path) -> None:
    reader = {".zip": _zip_members, ".parquet": _parquet_members}.get(archive.suffix.lower(), _tar_members)
    total = 0
    for count, (name, size, content) in enumerate(progress(reader(archive), archive.name, unit="file"), start=1):
        parts = PurePosixPath(name.replace("\\", "/")).parts
        if not parts or ".." in parts or PureWindowsPath(name).anchor:
            raise FedDGError(f"the archive {archive} holds a path that leaves its folder: {name}")
        total += size
        _check_size(archive, total, count)
        if any(map(is_litter, parts)):
            continue
        target = folder.joinpath(*parts)
        if target.exists():
            raise FedDGError(f"the archive {archive} holds {name} twice")
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file)


def _check_size(archive: Path, size: int, files: int) -> None:
    if size > MAX_BYTES or files > MAX_FILES:
        raise FedDGError(
            f"the archive {archive} unpacks to more than the limit of {MAX_BYTES // 10**9} GB or {MAX_FILES:,} files: "
            "unpack it yourself and name the folder"
        )


def _zip_members(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as zipped:
        members = [member for member in zipped.infolist() if not member.filename.endswith(("/", "\\"))]
        _check_size(archive, sum(member.file_size for member in members), len(members))
        for member in members:
            # Linux's zip and macOS write UTF-8 names without setting the flag that says so.
            flagged = member.flag_bits & 0x800
            name = member.filename if flagged else member.filename.encode("cp437").decode(errors="surrogateescape")
            try:
                content = zipped.open(member)
            except RuntimeError as error:
                raise FedDGError(f"the archive {archive} is encrypted or compressed in an unsupported way") from error
            with content:
                yield name, member.file_size, content


def _tar_members(archive: Path) -> Iterator[Member]:
    with tarfile.open(archive) as tarred:
        for member in tarred:
            if member.isdir():
                continue
            try:
                content = tarred.extractfile(member)
            except KeyError:
                content = None
            if content is None:
                raise FedDGError(f"the archive {archive} holds {member.name}, which is no file inside it")
            yield member.name, member.size, content


def _parquet_members(archive: Path) -> Iterator[Member]:
    """Rows of image, domain and label. Without names in the file, a class folder is named by its number."""
    from pyarrow import parquet

    table = parquet.ParquetFile(archive)
    if missing := {"image", "domain", "label"} - set(table.schema_arrow.names):
        raise FedDGError(f"{archive} lacks the column {min(missing)}")
    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    names = described.get("info", {}).get("features", {}).get("label", {}).get("names")
    rows = (row for batch in table.iter_batches(64) for row in batch.to_pylist())
    for number, row in enumerate(rows):
        label = names[row["label"]] if names else row["label"]
        file = PurePosixPath(row["image"]["path"] or "image.jpg")
        content = row["image"]["bytes"]
        # File names may repeat within a class, so each gains its row.
        yield (
            f"{row['domain']}/{label}/{file.stem}~{archive.stem}-{number}{file.suffix}",
            len(content),
            io.BytesIO(content),
        )
