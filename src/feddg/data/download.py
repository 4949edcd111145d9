"""Gets a benchmark from FEDDG_DATA or, failing that, from each public source in turn."""

import os
from pathlib import Path

import requests

from feddg.data.archives import is_archive, unpack
from feddg.data.benchmarks import Benchmark, RemoteFile
from feddg.data.layouts import list_benchmark, simplified
from feddg.data.scan import Listing
from feddg.errors import FedDGError
from feddg.files import building, digest, file_digest
from feddg.progress import progress, say

_TIMEOUT_SECONDS = 60


def obtain(benchmark: Benchmark, work: Path, *, published_split: bool = False) -> Listing:
    """With `published_split`, copies that come split are tried first."""
    if local := local_copy(benchmark, published_split=published_split):
        folder = unpack([local], work) if local.is_file() else local
        return list_benchmark(benchmark, folder, published_lists())
    failures = []
    for source in sorted(benchmark.sources, key=lambda source: published_split and not source.has_published_split):
        try:
            files = [_fetch(remote, work / "downloads") for remote in source.files]
            return list_benchmark(benchmark, unpack(files, work), published_lists())
        except FedDGError as error:
            failures.append(f"\n  - {error}")
    raise FedDGError(
        f"cannot download {benchmark.name}. Put its folder or archive in a folder DIR and set FEDDG_DATA=DIR. "
        f"Each source failed:{''.join(failures)}"
    )


def local_copy(benchmark: Benchmark, *, published_split: bool = False) -> Path | None:
    """Its folder in FEDDG_DATA or else its archive, which may be any repacking that has the right counts."""
    if (data := _data_folder()) is None:
        return None
    named = [entry for entry in data.iterdir() if simplified(entry.name.partition(".")[0]) in benchmark.aliases]
    split = {remote.name for source in benchmark.sources if source.has_published_split for remote in source.files}
    copies = [entry for entry in named if entry.is_dir() or is_archive(entry)]
    return min(
        copies, key=lambda copy: (published_split and copy.name not in split, copy.is_file(), copy), default=None
    )


def published_lists() -> Path | None:
    return (data := _data_folder()) and data / "PACS-splits"


def _data_folder() -> Path | None:
    if not (name := os.environ.get("FEDDG_DATA")):
        return None
    if not (folder := Path(name).expanduser()).is_dir():
        raise FedDGError(f"FEDDG_DATA is {name}, which is not a folder")
    return folder


def _fetch(remote: RemoteFile, downloads: Path) -> Path:
    folder = downloads / digest(remote.url, remote.checksum)[:16]
    if not folder.exists():
        say(f"Downloading {remote.url}")
        with building(folder) as fresh:
            try:
                _stream(remote, fresh / remote.name)
            except requests.HTTPError as error:
                raise FedDGError(f"{remote.url} is a dead link: {str(error).partition(' for url')[0]}") from error
            except requests.RequestException as error:
                raise FedDGError(f"{remote.url} could not be fetched whole ({type(error).__name__})") from error
            algorithm, _, expected = (remote.checksum or "").partition(":")
            if expected and (found := file_digest(fresh / remote.name, algorithm)) != expected:
                raise FedDGError(f"{remote.url} has the wrong checksum: {algorithm} is {found}, not {expected}")
            if not expected:
                # Nothing else would notice half a file before it is kept.
                unpack([fresh / remote.name], downloads.parent)
    return folder / remote.name


def _stream(remote: RemoteFile, target: Path) -> None:
    with requests.get(remote.url, stream=True, timeout=_TIMEOUT_SECONDS) as response, target.open("wb") as file:
        response.raise_for_status()
        size = int(response.headers.get("Content-Length", 0)) or None
        with progress(None, remote.name, total=size, unit="B", unit_scale=True) as bar:
            for chunk in response.iter_content(1 << 20):
                if file.tell() == 0 and chunk.lstrip().startswith(b"<"):
                    raise FedDGError(f"{remote.url} answered with an HTML page, as Drive does when a quota is spent")
                bar.update(file.write(chunk))
