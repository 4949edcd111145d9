from feddg.files import building, read_json, work_directory
from stages.common import IMAGES, PLAN, leave_out, start


def download(dataset: str) -> None:
    """Get DATASET from FEDDG_DATA, its public sources or your own path, and write its manifest and pixel stores."""
    if not (needs := read_json(PLAN / "data" / f"{dataset}.json")):
        leave_out(IMAGES / dataset)
        return
    from feddg.data.prepare import prepare_data

    with building(IMAGES / dataset) as fresh:
        prepare_data(dataset, fresh, work_directory(), **needs)


if __name__ == "__main__":
    start(download)
