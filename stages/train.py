import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

from feddg.errors import FedDGError
from feddg.files import building, read_json, work_directory, write_json
from stages.common import IMAGES, PLAN, RUNS, SPLITS, start

if TYPE_CHECKING:
    from feddg.pipeline.job import Job


def train(profile: str, experiment: str) -> None:
    """Run EXPERIMENT on each data set, held-out domain and seed. A run goes on from where it was stopped."""
    with building(RUNS / profile / experiment) as fresh:
        for number, job in enumerate(jobs(experiment)):
            from feddg.pipeline.job import RESULT, run_job

            done = run_job(job, work_directory())
            write_json(fresh / f"{number:03}" / RESULT, done.result)
            for figure in done.figures:
                shutil.copy(figure, fresh / f"{number:03}")


def jobs(experiment: str) -> Iterator["Job"]:
    """An experiment that the profile leaves out has none, and torch is never imported for it."""
    for name, task in read_json(PLAN / "train" / f"{experiment}.json").items():
        from feddg.config import Settings
        from feddg.data.dataset import Dataset
        from feddg.data.split import read_split
        from feddg.pipeline.job import Job

        dataset, settings = Dataset(IMAGES / name), Settings(**task["settings"])
        split = read_split(SPLITS / read_json(SPLITS / "experiments" / f"{experiment}.json")[name]["file"], dataset)
        domains = [domain for domain in dataset.domains if domain in (task["held_out"] or dataset.domains)]
        if not domains:
            raise FedDGError(f"{name} has no domain {task['held_out'][0]!r}; known: {', '.join(dataset.domains)}")
        for domain in domains:
            for seed in task["seeds"]:
                yield Job(experiment, settings, dataset, split, domain, seed, caveat=task["caveat"])


if __name__ == "__main__":
    start(train)
