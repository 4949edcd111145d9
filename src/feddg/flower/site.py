"""A site: its own images, settings and state. It obeys its own copy of the study, whatever a message says."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from feddg.data.columns import ColumnNames
from feddg.data.dataset import Dataset
from feddg.data.ingest import ingest
from feddg.data.scan import Listing
from feddg.data.sources import open_data
from feddg.data.split import make_split, scored_rows
from feddg.device import keep_freed_memory, select_device
from feddg.errors import FedDGError
from feddg.federation.client import ClientSetup, respond
from feddg.federation.roles import Roles
from feddg.files import digest, work_directory, write_file
from feddg.flower.study import Study, read_study
from feddg.flower.trust import check_trust
from feddg.message import Damaged, Message, read_saved, saved
from feddg.models.base import Backbone
from feddg.pipeline.inputs import Inputs, image_sizes
from feddg.pipeline.job import initial_model
from feddg.progress import say

# What the server adds to a message's metadata, and what a site answers with when it will not or cannot.
ENVELOPE, REFUSED = "envelope", "refused"
_IMAGES = ".work/images"


class Refusal(FedDGError):
    """Its message names no file, so the server may see it."""


def site_name(folder: Path) -> str:
    return (folder / "name").read_text(encoding="utf-8").strip()


def trusted_study(folder: Path, allowed: Collection[str]) -> Study:
    check_trust(study := read_study(folder), allowed)
    return study


@contextmanager
def opened_site(
    folder: Path, data: Path, allowed: Collection[str], columns: ColumnNames, *, skip_unreadable: bool
) -> Iterator["Site"]:
    site_name(folder)
    trusted_study(folder, allowed)
    (folder / ".work").mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / ".work/lock").acquire(timeout=0)
    except Timeout as error:
        raise FedDGError(f"another feddg is using {folder}: stop it first") from error
    with lock:
        listing = open_data(data, folder / ".work", one_site=True, columns=columns).listing
        if len(found := sorted({image.domain for image in listing.images})) > 1:
            raise FedDGError(f"{data} holds {found[0]} and {found[1]}: give this site's own <class>/<image> folder")
        yield prepare_site(folder, listing, allowed, skip_unreadable=skip_unreadable)


def prepare_site(
    folder: Path, listing: Listing, allowed: Collection[str] = (), *, skip_unreadable: bool = False
) -> "Site":
    """Decode the site's images and fill its caches, so that any mistake shows here and not at the server."""
    name, settings = site_name(folder), trusted_study(folder, allowed).resolved()
    listing = replace(listing, images=[replace(found, domain=name) for found in listing.images])
    ingest(name, listing, image_sizes(settings), folder / _IMAGES, skip_unreadable=skip_unreadable)
    return Site(folder, allowed)


class Site:
    """It keeps in memory only what it can make again, so it may be killed at any time."""

    def __init__(self, folder: Path, allowed: Collection[str] = ()) -> None:
        keep_freed_memory()
        self._folder, self._study = folder, trusted_study(folder, allowed)
        self._settings = settings = self._study.resolved()
        self._terms, self._dataset = self._study.terms(settings), Dataset(folder / _IMAGES)
        self._unknown_classes = set(self._dataset.classes) - set(self._study.labels)
        self._split = make_split(self._dataset, settings.split)
        self._dataset.classes = self._study.labels
        self._device = select_device(settings.precision)
        self._inputs = Inputs(self._dataset, settings, self._device, work_directory(folder / ".work"))
        self._parts_width = self._inputs.parts_width
        self._models: dict[tuple[int, bool], tuple[Backbone, Roles]] = {}

    def answer(self, message: Message) -> Message:
        try:
            return self._answer(message)
        except Refusal as refusal:
            say(f"Refused: {refusal}")
            return Message(meta={REFUSED: str(refusal)})
        except Exception as error:  # Any other message may name a file, so it stays in the site's log.
            traceback.print_exc()
            return Message(meta={REFUSED: f"it failed with {type(error).__name__}; its own log has the cause"})

    def setup(self, seed: int, *, pretrained: bool = True, scores: bool = False) -> ClientSetup:
        """`scores` is for a site that is left out: it then validates on all its images, and trains on none."""
        name, settings, inputs, classes = self._dataset.name, self._settings, self._inputs, len(self._study.labels)
        if not (kept := self._models.get((seed, True)) or self._models.get((seed, pretrained))):
            model = initial_model(settings, classes, self._parts_width, seed, pretrained=pretrained)
            kept = model.to(self._device.where), Roles(model, freeze_batch_norm=settings.freeze_batch_norm)
            self._models = {(seed, pretrained): kept}
        rows, regions = self._split[name], bool(kept[0].regions)
        scored = scored_rows(self._split, name, settings.split) if scores else rows["validation"]
        sides = inputs.examples([] if scores else rows["train"]), inputs.examples(scored, parts=regions)
        return ClientSetup(name, *sides, *kept, classes, settings.make_methods, settings, self._device, seed)

    def _answer(self, message: Message) -> Message:
        if not isinstance(envelope := message.meta.pop(ENVELOPE, None), dict):
            raise Refusal("that is no message of a feddg study, and this site runs no app")
        self._check_terms(envelope)
        if envelope["task"] == "greet":
            return self._greeting()
        # Frozen weights do not travel, so the site needs its own.
        setup = self.setup(envelope["seed"], pretrained="frozen" in message.meta, scores=envelope["task"] == "score")
        message.tensors = {name: tensor.to(self._device.where) for name, tensor in message.tensors.items()}
        if envelope["task"] == "score":
            return _respond(setup, Message(), message)[1]
        return self._exchange(setup, envelope, message)

    def _greeting(self) -> Message:
        dataset = self._dataset
        facts = {"data": dataset.digest, "parts_width": self._parts_width, "hardware": self._device.describe()}
        counts = {"skipped": len(dataset.skipped), "warnings": len(dataset.warnings)}
        return Message(meta=facts | counts | {"validation": len(self._split[dataset.name]["validation"])})

    def _exchange(self, setup: ClientSetup, envelope: dict[str, Any], message: Message) -> Message:
        """States are numbered, and the server says which to start from. So a message may come twice, or a round."""
        states = self._folder / ".work/states" / digest(envelope["run"])[:24]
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

    def _check_terms(self, envelope: dict[str, Any]) -> None:
        name, theirs = self._dataset.name, envelope["terms"]
        if envelope["site"] != name:
            raise Refusal(f"it calls itself {name}, but its key is that of {envelope['site']!r}")
        for term in self._terms | theirs:
            if theirs.get(term) != self._terms.get(term):
                raise Refusal(f"{term} is {self._terms.get(term)!r} there, and {theirs.get(term)!r} at the server")
        if self._unknown_classes:
            raise Refusal(f"it has the class {min(self._unknown_classes)!r}, which the study does not list")
        if envelope["data"] not in (None, self._dataset.digest):
            raise Refusal("its images have changed since the run began")


def _respond(setup: ClientSetup, state: Message, message: Message) -> tuple[Message, Message]:
    try:
        return respond(setup, state, message)
    except FedDGError as error:
        raise Refusal(str(error)) from error
