from pathlib import Path

from feddg.files import building, write_json
from feddg.params import read_params
from feddg.progress import say
from stages.common import PLAN, start


def plan() -> None:
    """Resolve and check every setting in params.yaml, and write a small file for each later stage."""
    from feddg.data.sources import BUILT_IN
    from feddg.pipeline.plan import data_needs, plan_tasks, report_plan

    params = read_params(Path("params.yaml"))
    tasks = plan_tasks(params)
    with building(PLAN) as fresh:
        write_json(fresh / "report.json", report_plan(params))
        for dataset in (*BUILT_IN, *params.datasets):
            if not (needs := data_needs(params, tasks, dataset)) and dataset in params.datasets:
                say(f"The data set {dataset} is not used: name it in only.datasets or in the profile.")
            write_json(fresh / "data" / f"{dataset}.json", needs)
        splits: dict[str, dict[str, object]] = {name: {} for name in params.experiments}
        parts: dict[str, dict[str, dict[str, object]]] = {name: {} for name in params.recipes}
        for experiment in params.experiments:
            own = {task.dataset: task for task in tasks if task.experiment == experiment}
            write_json(fresh / "train" / f"{experiment}.json", {name: task.describe() for name, task in own.items()})
            splits[experiment] = {name: task.settings.split.model_dump() for name, task in own.items()}
            parts[params.recipe_chain(experiment)[-1]][experiment] = {
                name: task.settings.model_dump(include={"parts", "precision"})
                for name, task in own.items()
                if task.settings.parts
            }
        write_json(fresh / "split.json", splits)
        for recipe, wanted in parts.items():
            write_json(fresh / "parts" / f"{recipe}.json", wanted)
    say(f"Profile {params.profile}: {len({task.experiment for task in tasks})} experiments.")


if __name__ == "__main__":
    start(plan)
