"""Unpacks zip and tar archives, and Hugging Face's parquet files."""

import io
import json
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from feddg.data.remarks import some
from feddg.data.scan import is_litter, subfolders
from feddg.data.zip_index import declared_index, has_more_entries
from feddg.errors import FedDGError
from feddg.files import building, digest, file_digest, is_intact, seal
from feddg.progress import progress

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".parquet")
MAX_BYTES = 500 * 10**9
MAX_FILES = 5_000_000
_UTF_8_FLAG = 0x800

Member = tuple[str, int, IO[bytes]]


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(SUFFIXES)


def unpack(archives: Sequence[Path], work: Path) -> Path:
    """The folder, under `work`, that holds what is in `archives`. It appears whole, and is made again if it changes."""
    for archive in filter(_is_zip, archives):
        with _reading(archive):
            if has_more_entries(archive, MAX_FILES):
                raise _too_large(archive)
    folder = work / "unpacked" / digest([file_digest(archive) for archive in archives])[:16]
    if not is_intact(folder):
        with building(folder) as fresh:
            for archive in archives:
                # A lone archive's name is that of its site, if it holds one site's classes.
                target = fresh / (archive.name.partition(".")[0] or "data") if len(archives) == 1 else fresh
                target.mkdir(exist_ok=True)
                with _reading(archive):
                    _extract(archive, target)
            seal(fresh)
    return subfolders(folder)[0] if len(archives) == 1 else folder


def doubtful_names(archive: Path) -> list[str]:
    """The remark, if any, on names in a zip that does not say how they are encoded."""
    if not _is_zip(archive):
        return []
    with zipfile.ZipFile(archive) as zipped:
        paths = [member.filename for member in zipped.infolist() if not member.flag_bits & _UTF_8_FLAG]
    used = [parts for parts in map(_parts, paths) if not any(map(is_litter, parts))]
    # Folders first, since they name the sites and classes.
    names = [*(name for parts in used for name in parts[:-1]), *(name for parts in used for name in parts[-1:])]
    if not (doubtful := [name for name in dict.fromkeys(names) if not name.isascii()]):
        return []
    return [
        f"the zip does not say how its names are encoded, so these may be wrong: {some(doubtful, most=5)}. "
        "If they are, unpack it where it was made and name the folder"
    ]


def _is_zip(archive: Path) -> bool:
    return archive.suffix.lower() == ".zip"


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(name.replace("\\", "/")).parts


@contextmanager
def _reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        tarfile.TarError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        ValueError,
        NotImplementedError,
        OSError,
    ) as error:
        # gzip and bz2 report damage as an OSError too, but without the system's error number.
        if isinstance(error, OSError) and error.errno:
            raise
        cause = str(error).partition("\n")[0].rstrip(":") or "it ends early"
        raise FedDGError(f"the archive {archive} is damaged or incomplete: {cause}") from error


def _extract(archive: Path, folder: Path) -> None:
    readers = {".zip": _zip_members, ".parquet": _parquet_members, ".txt": _as_it_is}
    reader = readers.get(archive.suffix.lower(), _tar_members)
    total = 0
    for count, (name, size, content) in enumerate(progress(reader(archive), archive.name, unit="file"), start=1):
        parts = _parts(name)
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
        raise _too_large(archive)


def _too_large(archive: Path) -> FedDGError:
    return FedDGError(
        f"the archive {archive} unpacks to more than the limit of {MAX_BYTES // 10**9} GB or {MAX_FILES:,} files: "
        "unpack it yourself and name the folder"
    )


def _as_it_is(file: Path) -> Iterator[Member]:
    """A list that is published beside the archives."""
    with file.open("rb") as content:
        yield file.name, file.stat().st_size, content


def _zip_members(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as zipped:
        # A damaged length in the index hides the entries after it from zipfile.
        if (declared_index(archive)[0] - len(zipped.infolist())) % 0x10000:
            raise zipfile.BadZipFile("its index lacks entries")
        members = [member for member in zipped.infolist() if not member.filename.endswith(("/", "\\"))]
        _check_size(archive, sum(member.file_size for member in members), len(members))
        for member in members:
            try:
                content = zipped.open(member)
            except RuntimeError as error:
                raise FedDGError(f"the archive {archive} is encrypted or compressed in an unsupported way") from error
            with content:
                yield member.filename, member.file_size, content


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
        _check_end(tarred)


def _check_end(tarred: tarfile.TarFile) -> None:
    """tarfile takes a damaged or missing header for the end, and stops short of the compressor's checksum."""
    tarred.fileobj.seek(tarred.offset + tarfile.BLOCKSIZE)
    chunk = tarred.fileobj.read(1 << 20)
    if not chunk:
        raise tarfile.ReadError("it stops without the blocks that end a tar")
    while chunk:
        if chunk.strip(b"\0"):
            raise tarfile.ReadError(f"the header at byte {tarred.offset:,} cannot be read")
        chunk = tarred.fileobj.read(1 << 20)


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
        if not (row["image"] or {}).get("bytes") or (names and row["label"] not in range(len(names))):
            raise FedDGError(f"row {number} of {archive} has no image or no label")
        label = names[row["label"]] if names else row["label"]
        file = PurePosixPath(row["image"]["path"] or "image.jpg")
        content = row["image"]["bytes"]
        # File names may repeat within a class, so each gains its row.
        yield (
            f"{row['domain']}/{label}/{file.stem}~{archive.stem}-{number}{file.suffix}",
            len(content),
            io.BytesIO(content),
        )
