"""Records: one small JSON file per finished run, from which every table is rendered."""

import json
import re
from pathlib import Path
from typing import Any

from feddg.errors import FedDGError
from feddg.evaluation.metrics import score
from feddg.files import digest, read_versioned, write_file

FORMAT = 1

Record = dict[str, Any]

_NEEDED = ("experiment", "dataset", "held_out", "seed", "setting", "settings", "selected", "last", "curve")


def make_record(result: dict[str, Any]) -> Record:
    """From a job's predictions and curves."""
    record = {"format": FORMAT, **result}
    predictions, curve = record.pop("predictions"), record["curve"]
    observed = [point["held_out"] for point in curve if "held_out" in point]
    return record | {
        "n_test": len(predictions["labels"]),
        "source_val": curve[record["selected_round"] - 1]["source_val"],
        "oracle_accuracy": max(observed, default=None),
        "bytes": {way: sum(sum(point[way].values()) for point in curve) for way in ("up", "down")},
        **{at: score(predictions["labels"], predictions[at], len(record["classes"])) for at in ("selected", "last")},
    }


def variant(record: Record) -> str:
    """Runs share it if they have one setting, one version of the method and the same data."""
    return digest(record["setting"], record["method_version"], record["data"])[:8]


def record_name(record: Record) -> str:
    names = [file_safe(record[key]) for key in ("experiment", "dataset", "held_out")]
    return "-".join([*names, f"seed{record['seed']}", variant(record)])


def file_safe(name: str) -> str:
    """Different names stay different, also where a file system ignores case."""
    plain = re.sub(r"[^a-z0-9_]+", "_", name.lower())[:40]
    return name if plain == name else f"{plain}_{digest(name)[:6]}"


def write_record(folder: Path, record: Record) -> None:
    """A line per key keeps it short and its changes readable."""
    lines = [f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in record.items()]
    write_file(folder / f"{record_name(record)}.json", "{\n" + ",\n".join(lines) + "\n}\n")


def read_records(folder: Path) -> list[Record]:
    records = []
    for path in sorted(folder.glob("[!.]*.json")):
        records.append(read_versioned(path, "record", FORMAT))
        if lacking := [key for key in _NEEDED if key not in records[-1]]:
            raise FedDGError(f"the record {path} lacks {lacking[0]}")
    return records
