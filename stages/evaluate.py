from feddg.files import building, digest, file_digest, read_json, write_json
from stages.common import EVALUATED, REPORTS, RUNS, planned, start, workspace


def evaluate(profile: str) -> None:
    """Add each run's record to the reports, and write DVC's metrics and curves."""
    from feddg.data.benchmarks import BENCHMARKS
    from feddg.evaluation.records import write_record
    from feddg.pipeline.report import keep_run, profile_series
    from feddg.reporting.write import write_metrics

    plan = planned("report")
    with building(EVALUATED / profile) as fresh:
        for experiment in plan["current"]:
            for file in sorted((RUNS / profile / experiment).glob("*/result.json")):
                result = read_json(file)
                # Reports are committed, and a benchmark's images are not ours to publish.
                figures = [] if result["dataset"] in BENCHMARKS else file.parent.glob("*.webp")
                write_record(workspace() / REPORTS / profile / "records", keep_run(fresh, result, figures))
        write_metrics(REPORTS / profile, profile_series(REPORTS / profile, plan, fresh))
        contents = {file.name: file_digest(file) for file in fresh.rglob("*") if file.is_file()}
        write_json(fresh / "key.json", {"key": digest(contents)[:16]})


if __name__ == "__main__":
    start(evaluate)
