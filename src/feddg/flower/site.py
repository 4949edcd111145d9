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
from feddg.evaluation.metrics import score
from feddg.federation.client import Site, respond
from feddg.files import digest, work_directory, write_file
from feddg.flower.study import Study, read_study
from feddg.message import Message
from feddg.models.inference import predict_logits
from feddg.parts.cache import PartsCache
from feddg.parts.options import IMAGE_SIZE
from feddg.pipeline.inputs import Inputs, image_sizes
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
        return Message(meta=facts | {"validation": len(rows["validation"]), "hardware": device.describe()})
    model = settings.make_model(len(study.labels), inputs.parts_width, pretrained=False).to(device.where)
    message.tensors = {name: tensor.to(device.where) for name, tensor in message.tensors.items()}
    if envelope["task"] == "score":
        model.load_state_dict(message.get("weights"))
        examples = inputs.examples(scored_rows(split, dataset.name, settings.split), parts=bool(model.regions))
        predictions = predict_logits(model, examples, device).argmax(dim=1).tolist()
        return Message(meta={"confusion": score(examples.labels.tolist(), predictions, len(study.labels))["confusion"]})
    sides = inputs.examples(rows["train"]), inputs.examples(rows["validation"], parts=bool(model.regions))
    site = Site(
        dataset.name, *sides, model, len(study.labels), settings.make_methods, settings, device, envelope["seed"]
    )
    return _exchange(site, folder / ".work/states" / digest(envelope["run"])[:24], envelope, message)


def _exchange(site: Site, states: Path, envelope: dict[str, Any], message: Message) -> Message:
    """States are numbered, and the server says which to start from. So a message may come twice, or a round again."""
    number, state = envelope["state"], Message()
    if number:
        if not (path := states / f"{number:d}.safetensors").is_file():
            raise Refusal("its state of this run is lost: restore it, or start again with another --out")
        state = Message.read(path, str(site.device.where))
    try:
        state, reply = respond(site, state, message)
    except FedDGError as error:
        raise Refusal(str(error)) from error
    if number is not None:
        write_file(states / f"{number + 1:d}.safetensors", state.to_bytes())
    for path in states.glob("*.safetensors"):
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
