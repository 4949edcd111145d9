"""Lists a data set, whether it is built in or a user's folder, archive or CSV."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from feddg.data import demo, scan, table
from feddg.data.archives import SUFFIXES, doubtful_names, is_archive, unpack
from feddg.data.benchmarks import BENCHMARKS
from feddg.data.columns import ColumnNames
from feddg.data.download import obtain, published_lists
from feddg.data.layouts import is_benchmark, list_benchmark
from feddg.data.scan import Listing, clean_name, scan_folder
from feddg.errors import FedDGError

# The domains of each data set that needs no path.
BUILT_IN = {demo.NAME: demo.DOMAINS, **{name: tuple(benchmark.counts) for name, benchmark in BENCHMARKS.items()}}


@dataclass(frozen=True)
class Opened:
    name: str
    listing: Listing
    built_in: bool = False


def list_built_in(name: str, work: Path, *, published_split: bool = False) -> Listing:
    if name == demo.NAME:
        return scan_folder(demo.draw_demo(work / "demo"))
    return obtain(BENCHMARKS[name], work, published_split=published_split)


def list_unlabelled(paths: Sequence[Path], columns: ColumnNames = None) -> Listing:
    return scan.list_unlabelled(paths)


def open_data(
    path: Path, work: Path, *, one_site: bool = False, published_split: bool = False, columns: ColumnNames = None
) -> Opened:
    """A whole copy of a benchmark is known by its domains and counts. A built-in name will do for a path."""
    if not path.exists():
        if str(path) in BUILT_IN:
            return Opened(str(path), list_built_in(str(path), work, published_split=published_split), built_in=True)
        raise FedDGError(f"{path} does not exist")
    name = clean_name(path.resolve().name).lower()
    name = name if path.is_dir() else name.partition(".")[0]
    if path.is_file() and path.suffix.lower() in table.SUFFIXES:
        return Opened(name, table.read_table(path, one_site=one_site))
    if not (path.is_dir() or is_archive(path)):
        raise FedDGError(f"{path} is not a folder, a CSV file or an archive ({', '.join(SUFFIXES)})")
    folder = path if path.is_dir() else unpack([path], work)
    for benchmark in BENCHMARKS.values():
        if is_benchmark(benchmark, folder):
            return Opened(benchmark.name, list_benchmark(benchmark, folder, published_lists()), built_in=True)
    try:
        listing = scan_folder(folder, one_site=one_site)
    except FedDGError as error:
        raise FedDGError(str(error).replace(str(folder), str(path))) from error
    if path.is_file():
        listing.remarks += doubtful_names(path)
    return Opened(name, listing)
