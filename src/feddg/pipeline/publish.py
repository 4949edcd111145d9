"""An output folder. Its report, models and cards are made aside, and take the place of the old ones together."""

import filecmp
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from feddg.data.benchmarks import BENCHMARKS
from feddg.errors import FedDGError
from feddg.evaluation.records import Record, file_safe, read_records, record_name
from feddg.files import digest, file_digest, scratch_folder
from feddg.ownership import Ledger, files_under
from feddg.pipeline.bundle import write_trained
from feddg.pipeline.job import Finished
from feddg.pipeline.report import keep_run, read_own_tables, write_run_report
from feddg.progress import say
from feddg.tracking import check_tracking

_REPORT = (
    "index.html",
    "results.csv",
    "metrics.json",
    "tables.md",
    "tables.tex",
    "tables.csv",
    "all-tables.tex",
    "tex",
    "curves",
)
_MODELS = ("model", "models")
# These only gain files, under names that hold a hash.
_GROWING = ("records", "predictions", "figures")
_EARLIER = "earlier"


def check_output(out: Path, data: Path | None = None) -> None:
    """Refuse a folder in which a run would replace, or add to, something of the user's."""
    if data and out.resolve().is_relative_to(data.resolve()):
        raise FedDGError(f"the output folder {out} lies inside the data, where its figures would count as images")
    for path in (out, *(out / name for name in (*_GROWING, _EARLIER))):
        if path.exists() and not path.is_dir():
            raise FedDGError(f"{path} is a file, where feddg needs a folder: move it, or choose another --out")
        if data and path != out and data.resolve() == path.resolve():
            raise FedDGError(f"feddg writes to {path}, which is the data: choose another --out")
    Ledger(out).check([*_REPORT, *_MODELS])
    read_records(out / "records")
    read_own_tables(out)
    check_tracking()


def render_again(out: Path) -> list[Record]:
    """The report of whatever records `out` now holds. Its models stay."""
    check_output(out)
    if not (records := read_records(out / "records")):
        raise FedDGError(f"{out / 'records'} holds no record: name the output folder of a run, or copy records there")
    with scratch_folder(out) as fresh, FileLock(out / ".feddg.lock"):
        _copy_kept(out, fresh, images=True)
        notes, dataset = Ledger(out).notes, max(records, key=lambda record: record["finished"])["dataset"]
        published = any(record["dataset"] in BENCHMARKS for record in records)
        models_of = notes.get("experiment", "") if any((out / name).exists() for name in _MODELS) else ""
        current, own = notes.get("current", {}), read_own_tables(out)
        write_run_report(fresh, dataset, current, published=published, models_of=models_of, own=own)
        _swap(out, fresh, notes)
    return records


def publish(
    out: Path,
    runs: Sequence[Finished],
    study: str,
    *,
    published: bool,
    images: bool = True,
    others: Sequence[Finished] = (),
) -> list[Record]:
    """Add the runs of one setting, and return the records of those that left a domain out.

    `study` is equal for calls whose runs would give the same results. Their models may stand together.
    Without `images`, the figures of earlier runs go too. `others` get no record, and only calibrate the models.
    """
    first = runs[0].result
    study = digest(study, [first[key] for key in ("experiment", "dataset", "seed", "warnings")])[:16]
    with scratch_folder(out) as fresh, FileLock(out / ".feddg.lock"):
        check_output(out)
        figures = list(out.glob("figures/*.webp"))
        _copy_kept(out, fresh, images=images)
        folds = [run for run in runs if run.result["held_out"] is not None]
        records = [keep_run(fresh, run.result, run.figures if images else []) for run in folds]
        write_models(fresh, [*runs, *others], records)
        experiment, dataset = first["experiment"], first["dataset"]
        current = {experiment: {dataset: {key: first[key] for key in ("setting", "method_version", "data")}}}
        if (fresh / "records").exists():
            write_run_report(
                fresh, dataset, current, published=published, models_of=experiment, own=read_own_tables(out)
            )
        _swap(out, fresh, {"study": study, "experiment": experiment, "current": current})
        if not images:
            _remove_figures(out, figures)
    return records


def _copy_kept(out: Path, fresh: Path, *, images: bool) -> None:
    for pattern in ("records/*.json", *["figures/*.webp", "predictions/*.csv"] * images):
        for file in out.glob(pattern):
            (fresh / file.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(file, fresh / file.relative_to(out))


def _remove_figures(out: Path, figures: Sequence[Path]) -> None:
    """Only those of its records. What finished runs and earlier reports hold is named, as it cannot be made again."""
    names = set(map(record_name, read_records(out / "records")))
    for figure in figures:
        if figure.stem.rpartition("-")[0] in names:
            figure.unlink()
    places = {".work": ".work/runs/*/*.webp", _EARLIER: f"{_EARLIER}/*/index.html"}
    for name in (name for name, pattern in places.items() if any(out.glob(pattern))):
        say(f"{out / name} may still hold images, from earlier runs: remove it before you share the folder.")


def write_models(folder: Path, runs: Sequence[Finished], records: Sequence[Record]) -> None:
    """Of the runs that kept their weights."""
    first_seed = runs[0].result["seed"]
    for run in (run for run in runs if run.has_weights):
        held_out, seed = run.result["held_out"], run.result["seed"]
        own = [each for each in records if held_out is None or (each["held_out"], each["seed"]) == (held_out, seed)]
        name = "model" if held_out is None else f"models/without-{file_safe(held_out)}"
        name += f"-seed{seed}" * (seed != first_seed)
        write_trained(folder / name, run, runs, own)


def _swap(out: Path, fresh: Path, notes: dict[str, Any]) -> None:
    """The old files leave before any new one comes, so a kill can leave files missing but never mismatched."""
    ledger = Ledger(out)
    if ledger.notes.get("study") != notes.get("study") and any((out / name).exists() for name in _MODELS):
        _set_aside(out, ledger.notes.get("experiment", "run"))
    bundles = [path.relative_to(fresh) for path in (*fresh.glob("model"), *fresh.glob("models/*"))]
    replaced = [*bundles, *(Path(name) for name in _REPORT if (fresh / name).exists())]
    (old := fresh / "old").mkdir()
    for number, path in enumerate(path for path in (*map(Path, _REPORT), *bundles) if (out / path).exists()):
        (out / path).rename(old / str(number))
    ledger.notes = notes
    written = [file for name in replaced for file in files_under(fresh / name)]
    ledger.expect({file.relative_to(fresh).as_posix(): file_digest(file) for file in written})
    added = [file.relative_to(fresh) for name in _GROWING for file in files_under(fresh / name)]
    added = [path for path in added if not ((out / path).exists() and filecmp.cmp(fresh / path, out / path, False))]
    for path in (*added, *replaced):
        (out / path).parent.mkdir(exist_ok=True)
        shutil.move(fresh / path, out / path)
    ledger.settle()


def _set_aside(out: Path, experiment: str) -> None:
    """Another run's models keep their own report, and a copy of the records that it links to."""
    numbers = [int(number) for path in out.glob(f"{_EARLIER}/*") if (number := path.name.split("-")[0]).isdecimal()]
    folder = out / _EARLIER / f"{max(numbers, default=0) + 1}-{file_safe(str(experiment))}"
    folder.mkdir(parents=True)
    if (out / "records").exists():
        shutil.copytree(out / "records", folder / "records")
    for name in (name for name in (*_MODELS, *_REPORT) if (out / name).exists()):
        (out / name).rename(folder / name)
    say(f"The models that were in {out} are of another setting or other data. They are now in {folder}.")
