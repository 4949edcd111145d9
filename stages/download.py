from pathlib import Path

from feddg.files import building, read_json, work_directory
from stages.common import IMAGES, PLAN, start


def download(dataset: str) -> None:
    """Get DATASET from FEDDG_DATA, its public sources or your own path, and write its manifest and pixel stores."""
    if not (needs := read_json(PLAN / "data" / f"{dataset}.json")):
        with building(IMAGES / dataset):
            return
    from feddg.data.check import check_runnable
    from feddg.data.ingest import ingest
    from feddg.data.sources import list_built_in, open_data

    if own := "path" in needs:
        listing = open_data(Path(needs["path"]), work_directory()).listing
    else:
        listing = list_built_in(dataset, work_directory(), published_split=needs["published_split"])
    with building(IMAGES / dataset) as fresh:
        made = ingest(dataset, listing, needs["sizes"], fresh, skip_unreadable=own and needs["skip_unreadable"])
        check_runnable(made, warn=own)


if __name__ == "__main__":
    start(download)
