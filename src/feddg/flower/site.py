"""A site: its own images, parts cache and state. Flower starts a process for each message, so all of it is on disk."""

import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from feddg.config import Settings
from feddg.data.dataset import Dataset
from feddg.data.ingest import ingest
from feddg.data.scan import Listing
from feddg.data.split import make_split, scored_rows
from feddg.device import keep_freed_memory, select_device
from feddg.errors import FedDGError
from feddg.federation.client import ClientSetup, respond
from feddg.federation.roles import Roles
from feddg.files import digest, work_directory, write_file
from feddg.flower.study import Study, read_study
from feddg.message import Damaged, Message, read_saved, saved
from feddg.parts.cache import PartsCache
from feddg.parts.options import IMAGE_SIZE
from feddg.pipeline.inputs import Inputs, image_sizes
from feddg.pipeline.job import initial_model
from feddg.progress import say

# What the server adds to a message's metadata, and what a site answers with when it will not or cannot.
ENVELOPE, REFUSED = "envelope", "refused"


class Refusal(FedDGError):
    """Its message names no file, so the server may see it."""


def site_name(folder: Path) -> str:
    return (folder / "name").read_text(encoding="utf-8").strip()


def prepare_site(folder: Path, listing: Listing, *, skip_unreadable: bool = False) -> None:
    """Decode the site's images and fill its parts cache, so that any mistake shows here and not at the server."""
    name, settings, work = site_name(folder), read_study(folder).resolved(), work_directory(folder / ".work")
    listing = replace(listing, images=[replace(found, domain=name) for found in listing.images])
    dataset = ingest(name, listing, image_sizes(settings), folder / ".work/images", skip_unreadable=skip_unreadable)
    if settings.parts:
        PartsCache(settings.parts, select_device(settings.precision), work).fill(dataset.pixels(IMAGE_SIZE))


def answer(folder: Path, message: Message) -> Message:
    try:
        with FileLock(folder / ".work/lock"):
            return _answer(folder, message)
    except Refusal as refusal:
        say(f"Refused: {refusal}")
        return Message(meta={REFUSED: str(refusal)})
    except Exception as error:  # Any other message may name a file, so it stays in the site's log.
        traceback.print_exc()
        return Message(meta={REFUSED: f"it failed with {type(error).__name__}; its own log has the cause"})


def _answer(folder: Path, message: Message) -> Message:
    keep_freed_memory()
    envelope, study = message.meta.pop(ENVELOPE), read_study(folder)
    settings, dataset = study.resolved(), Dataset(folder / ".work/images")
    _check_terms(envelope, study, settings, dataset)
    dataset.classes = study.labels
    device = select_device(settings.precision)
    inputs = Inputs(dataset, settings, device, work_directory(folder / ".work"))
    split = make_split(dataset, settings.split)
    rows = split[dataset.name]
    if envelope["task"] == "greet":
        facts = {"data": dataset.digest, "skipped": len(dataset.skipped), "parts_width": inputs.parts_width}
        facts |= {"warnings": len(dataset.warnings), "validation": len(rows["validation"])}
        return Message(meta=facts | {"hardware": device.describe()})
    # Frozen weights do not travel, so the site needs its own.
    classes, seed, pretrained = len(study.labels), envelope["seed"], "frozen" in message.meta
    model = initial_model(settings, classes, inputs.parts_width, seed, pretrained=pretrained).to(device.where)
    roles = Roles(model, freeze_batch_norm=settings.freeze_batch_norm)
    message.tensors = {name: tensor.to(device.where) for name, tensor in message.tensors.items()}
    scores = envelope["task"] == "score"
    scored = scored_rows(split, dataset.name, settings.split) if scores else rows["validation"]
    sides = inputs.examples([] if scores else rows["train"]), inputs.examples(scored, parts=bool(model.regions))
    setup = ClientSetup(dataset.name, *sides, model, roles, classes, settings.make_methods, settings, device, seed)
    if scores:
        return _respond(setup, Message(), message)[1]
    return _exchange(setup, folder / ".work/states" / digest(envelope["run"])[:24], envelope, message)


def _respond(setup: ClientSetup, state: Message, message: Message) -> tuple[Message, Message]:
    try:
        return respond(setup, state, message)
    except FedDGError as error:
        raise Refusal(str(error)) from error


def _exchange(setup: ClientSetup, states: Path, envelope: dict[str, Any], message: Message) -> Message:
    """States are numbered, and the server says which to start from. So a message may come twice, or a round again."""
    number, state = envelope["state"], Message()
    if number:
        try:
            state = read_saved(states / f"{number:d}.state", setup.device.where)
        except (FileNotFoundError, Damaged) as error:
            raise Refusal("its state of this run is lost or damaged: restore it, or use another --out") from error
    state, reply = _respond(setup, state, message)
    if number is not None:
        write_file(states / f"{number + 1:d}.state", saved(state))
    for path in states.glob("*.state"):
        if int(path.stem) < envelope["committed"]:
            path.unlink()
    return reply


def _check_terms(envelope: dict[str, Any], study: Study, settings: Settings, dataset: Dataset) -> None:
    if envelope["site"] != dataset.name:
        raise Refusal(f"it calls itself {dataset.name}, but its key is that of {envelope['site']}")
    for term, own in study.terms(settings).items():
        if (theirs := envelope["terms"].get(term)) != own:
            raise Refusal(f"{term} is {own!r} there, and {theirs!r} at the server")
    if unknown := min(set(dataset.classes) - set(study.labels), default=None):
        raise Refusal(f"it has the class {unknown!r}, which the study does not list")
    if envelope["data"] not in (None, dataset.digest):
        raise Refusal("its images have changed since the run began")
