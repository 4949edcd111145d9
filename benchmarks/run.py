"""Runs the benchmarks, and adds their figures to `reports/`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import scaling
from benchmarks.busy import busy_machine
from benchmarks.consortium import many_sites
from benchmarks.encode import compare_encoders
from benchmarks.federation import flower_round
from benchmarks.measure import Figures
from benchmarks.parts import compare_parts
from benchmarks.rounds import compare_convolutions, compare_rounds
from benchmarks.suite import suite
from feddg.compute.device import Device, select_device
from feddg.core.files import read_json, scratch_folder, work_directory, write_json
from feddg.settings.params import lookup
from stages.common import REPORTS, start

_COMPARISONS = ("fedavg_round", "mcsad_round", "winograd", "parts", "encode")
_SCALING = {
    "start_up": scaling.start_up,
    "ingest": scaling.ingest_images,
    "domainnet": scaling.domainnet_size,
    "classes": scaling.many_classes,
    "patients": scaling.many_patients,
    "clients": scaling.many_clients,
    "checkpoint": scaling.checkpoint_size,
    "busy": busy_machine,
    "flower": flower_round,
    "sites": many_sites,
    "grid": scaling.grid_workers,
}
_TIMED = dict.fromkeys([*_COMPARISONS, *_SCALING])
_NAMES = _TIMED | {"suite": None}


def run(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(_NAMES)}. By default all but suite.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Of each side of a comparison.")] = 3,
    per_class: Annotated[int, typer.Option(min=5, help="PACS images of each class at each client, in a round.")] = 16,
) -> None:
    """Time feddg beside a plain baseline, and at scale. Run it on idle cores."""
    for name in names or ():
        lookup(_NAMES, name, "benchmark")
    best = select_device()
    devices = list(dict.fromkeys([best, select_device("fp32")]))
    for name in names or _TIMED:
        if name == "suite":
            suite()
            continue
        # On the work directory's disk, since the system's may be memory.
        with scratch_folder(work_directory()) as scratch:
            if name in _SCALING:
                _add("scaling.json", name, _SCALING[name](scratch) | {"hardware": best.describe()})
                continue
            for compared, by_device in _compare(name, devices, repeats, per_class, scratch).items():
                for device, figures in by_device.items():
                    _add("benchmarks.json", compared if device == best else f"{compared}_fp32", figures)


def _compare(
    name: str, devices: list[Device], repeats: int, per_class: int, scratch: Path
) -> dict[str, dict[Device, Figures]]:
    """Time our side in each precision, against one fp32 baseline."""
    if name == "winograd":
        return {name: {select_device("fp32"): compare_convolutions(per_class, repeats, scratch)}}
    if name == "encode":
        return {name: compare_encoders(devices, repeats, scratch)}
    if name == "parts":
        return compare_parts(devices, repeats, scratch)
    return {name: compare_rounds(name.removesuffix("_round"), devices, per_class, repeats, scratch)}


def _add(file: str, name: str, figures: Figures) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda number: float(f"{float(number):.4g}"))
    write_json(REPORTS / file, (read_json(REPORTS / file) if (REPORTS / file).exists() else {}) | {name: rounded})
    typer.echo(f"{name}: {json.dumps(rounded)}")


if __name__ == "__main__":
    start(run)
