"""A run's worst errors, with their pictures and file names where the output folder may hold images."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from feddg.evaluation.records import Record
from feddg.reporting.plots import data_uri


@dataclass(frozen=True)
class Mistake:
    label: str
    predicted: str
    confidence: float
    picture: str = ""
    path: str = ""


def mistakes(record: Record, strip: Path | None, predictions: Path | None) -> list[Mistake]:
    """A file's name may tell of a patient as its picture does, so it shows only with that."""
    errors, classes = record.get("worst_errors", []), record["classes"]
    pictures = _squares(strip) if strip else {}
    paths = _paths(predictions) if strip and predictions else {}
    return [
        Mistake(
            classes[error["label"]],
            classes[error["predicted"]],
            error["confidence"],
            pictures.get(place, ""),
            paths.get(error["row"], ""),
        )
        for place, error in enumerate(errors)
    ]


def _squares(strip: Path) -> dict[int, str]:
    squares = {}
    with Image.open(strip) as image:
        for place, left in enumerate(range(0, image.width, image.height)):
            image.crop((left, 0, left + image.height, image.height)).save(content := io.BytesIO(), "jpeg", quality=90)
            squares[place] = data_uri(content.getvalue(), "jpeg")
    return squares


def _paths(predictions: Path) -> dict[int, str]:
    with predictions.open(newline="", encoding="utf-8", errors="replace") as file:
        return {row: line.get("path") or "" for row, line in enumerate(csv.DictReader(file))}
