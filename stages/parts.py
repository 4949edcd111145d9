from functools import cache

from feddg.files import building, digest, work_directory, write_json
from stages.common import PARTS, images_of, importing_torch, planned, start


def parts(recipe: str) -> None:
    """Cache the SAM masks and embeddings that RECIPE's experiments read, if any do, and write an index of hashes."""
    with building(PARTS / recipe) as fresh:
        for experiment, wanted in planned(f"parts/{recipe}").items():
            used = {}
            for dataset, values in wanted.items():
                index = _fill(dataset, values["precision"], values["keep_aspect"], **values["parts"])
                used[dataset] = digest(index)[:16]
                write_json(fresh / "index" / f"{dataset}-{used[dataset]}.json", index)
            write_json(fresh / f"{experiment}.json", used)


@cache
def _fill(dataset: str, precision: str, keep_aspect: bool, **options: object) -> dict[str, object]:
    with importing_torch():
        from feddg.config import Settings
        from feddg.data.dataset import Dataset
        from feddg.options import validated
        from feddg.parts import embed  # noqa: F401  Forked workers need not import timm again.
        from feddg.pipeline.grid import fill_parts
        from feddg.pipeline.workers import open_workers

    settings = validated(Settings, {"parts": options, "precision": precision, "keep_aspect": keep_aspect})
    with open_workers() as workers:
        return fill_parts(Dataset(images_of(dataset).resolve()), settings, work_directory(), workers)


if __name__ == "__main__":
    start(parts)
