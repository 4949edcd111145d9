from functools import cache

from feddg.files import building, digest, read_json, work_directory, write_json
from stages.common import IMAGES, PARTS, PLAN, start


def parts(recipe: str) -> None:
    """Cache the SAM masks and embeddings that RECIPE's experiments read, if any do, and write an index of hashes."""
    with building(PARTS / recipe) as fresh:
        for experiment, wanted in read_json(PLAN / "parts" / f"{recipe}.json").items():
            used = {}
            for dataset, values in wanted.items():
                index = _fill(dataset, values["precision"], **values["parts"])
                used[dataset] = digest(index)[:16]
                write_json(fresh / "index" / f"{dataset}-{used[dataset]}.json", index)
            write_json(fresh / f"{experiment}.json", used)


@cache
def _fill(dataset: str, precision: str, **options: object) -> dict[str, object]:
    from feddg.config import Settings
    from feddg.data.dataset import Dataset
    from feddg.device import keep_freed_memory, select_device
    from feddg.options import validated
    from feddg.parts.cache import FORMAT, PartsCache
    from feddg.parts.options import IMAGE_SIZE

    keep_freed_memory()
    settings = validated(Settings, {"parts": options, "precision": precision})
    assert settings.parts is not None
    store = PartsCache(settings.parts, select_device(settings.precision), work_directory())
    return {"format": FORMAT, "cache": store.key, "images": store.fill(Dataset(IMAGES / dataset).pixels(IMAGE_SIZE))}


if __name__ == "__main__":
    start(parts)
