"""Finds from sums which changes to an image keep its label, and then trains on those changes alone."""

from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, one_hot

from feddg.core.schema import Options
from feddg.data.augment import luminance
from feddg.data.batches import Batch
from feddg.data.shifts import shifted
from feddg.methods.base import Client, Method, Round, Server
from feddg.methods.closed_form.moments import Moments
from feddg.models.ensemble import Ensemble

SURVEY = "survey"
_CHANGES = {"turn": lambda images: images.rot90(1, (2, 3)), "mirror": lambda images: images.flip(3)}
# For each finding, the ensemble's buffer and the report's words.
_FOUND = {
    "turn": ("may_turn", "Turning keeps the label"),
    "mirror": ("may_mirror", "Mirroring keeps the label"),
    "colour": ("colour_is_cue", "Overall colour is a cue"),
}
# The side at which a layout is measured, and the cells along it.
_SIDE, _CELLS = 32, 4
# A change alters the label if it moves some class's layout by this share of the spread within classes, and by so
# many times what chance gives.
_LOPSIDED, _CHANCE = 0.08, 2
# A class with fewer images says nothing of its layout.
_LEAST_IMAGES = 8
# Colour is a cue if the classes explain this share of its variance, and so many times what the sites explain.
_CUE, _OVER_SITES = 0.25, 2


class SurveyOptions(Options):
    # Whether an image keeps its label when it is turned. By default the sources' images decide, as for the next two.
    turn: bool | None = None
    # Whether it keeps its label when it is mirrored.
    mirror: bool | None = None
    # Whether its overall colour tells its class. If not, colours are levelled, and stained at random in training.
    colour: bool | None = None


class Finding(NamedTuple):
    holds: bool
    why: str


class Survey(Method):
    options_type = SurveyOptions
    backbone = Ensemble
    reads_pixels = True
    moves_pixels = True

    def schedule(self, rounds: list[Round]) -> list[Round]:
        return [Round((SURVEY,), SURVEY, everyone=True), *rounds]

    def answer(self, client: Client, exchange: str) -> None:
        if exchange == SURVEY:
            batches = client.train.in_order(torch.device("cpu"))
            measures = [measured(batch.images) for batch in batches]
            joined = {name: torch.cat([each[name] for each in measures]) for name in measures[0]}
            client.reply.put_terms(SURVEY, survey_sums(joined, torch.from_numpy(client.train.labels), client.classes))

    def finish(self, server: Server, exchange: str) -> None:
        if exchange != SURVEY:
            return
        found = findings({name: each.cpu() for name, each in server.sums(SURVEY).items()})
        given = self.options.model_dump(exclude_none=True)
        found |= {name: Finding(holds, "your settings say so") for name, holds in given.items()}
        for name, (buffer, _) in _FOUND.items():
            server.weights = server.weights | {buffer: torch.full_like(server.weights[buffer], found[name].holds)}
        server.chosen[SURVEY] = [
            {"what": what, "value": "yes" if found[name].holds else "no", "why": found[name].why}
            for name, (_, what) in _FOUND.items()
        ]

    def transform(self, client: Client, batch: Batch) -> Batch:
        model = cast(Ensemble, client.model)
        turn, mirror, stain = bool(model.may_turn), bool(model.may_mirror), not model.colour_is_cue
        images = shifted(model.shrunk(batch.images), client.random("shift"), turn=turn, mirror=mirror, stain=stain)
        return batch.with_images(images)


def measured(images: Tensor) -> dict[str, Tensor]:
    """Return each image's mean colour, and how each change moves its layout."""
    small = adaptive_avg_pool2d(images, _SIDE)
    grey = luminance(small)
    moved = {name: _layout(grey) - _layout(change(grey)) for name, change in _CHANGES.items()}
    return moved | {"colour": small.mean(dim=(2, 3))}


def _layout(grey: Tensor) -> Tensor:
    """Return the brightness of each cell, and the strength of its edges in four directions, whatever the lighting."""
    grey = (grey - grey.mean(dim=(2, 3), keepdim=True)) / (grey.std(dim=(2, 3), keepdim=True) + 0.01)
    falling, rising = grey[..., 1:, 1:] - grey[..., :-1, :-1], grey[..., :-1, 1:] - grey[..., 1:, :-1]
    edges = torch.cat([falling, rising, (falling + rising) / 2**0.5, (falling - rising) / 2**0.5], dim=1).abs()
    return torch.cat([adaptive_avg_pool2d(each, _CELLS).flatten(1) for each in (grey, edges)], dim=1)


def survey_sums(measures: dict[str, Tensor], labels: Tensor, classes: int) -> dict[str, Tensor]:
    """Return one site's terms."""
    sums = vars(Moments.of_site([(measures["colour"][:, None], labels)], torch.ones(classes, dtype=torch.float64)))
    for name in _CHANGES:
        # What all classes share, such as light from above, tells none of them apart.
        moved = measures[name].double() - measures[name].double().mean(dim=0)
        sums = sums | {name: one_hot(labels, classes).double().T @ moved, f"{name}_squares": moved.square().sum()}
    return sums


def findings(sums: dict[str, Tensor]) -> dict[str, Finding]:
    """Return whether turning and mirroring keep the label, and whether colour is a cue."""
    colours = Moments.from_tensors(sums)
    found = {name: _keeps_label(colours.mass.round(), sums[name], sums[f"{name}_squares"]) for name in _CHANGES}
    total = float(colours.covariance.trace().clamp_min(1e-12))
    classes, sites = 1 - float(colours.within_classes.trace()) / total, float(colours.between_sites.trace()) / total
    why = f"the classes explain {classes:.0%} of the variance in mean colour, and the sites {max(sites, 0):.0%}"
    return found | {"colour": Finding(classes >= max(_CUE, _OVER_SITES * sites), why)}


def _keeps_label(counts: Tensor, class_sums: Tensor, squares: Tensor) -> Finding:
    """Judge a change by an analysis of variance of how it moves the images' layouts."""
    if not (judged := counts >= _LEAST_IMAGES).any():
        return Finding(False, f"no class has the {_LEAST_IMAGES} training images that it takes to tell")
    between = class_sums.square().sum(dim=1) / counts.clamp_min(1)
    within = ((squares - between.sum()) / (counts.sum() - counts.count_nonzero())).clamp_min(1e-9)
    lopsided = float(((between / within - _CHANCE) / counts)[judged].max().clamp(0, 9.99))
    moves = f"it moves a class's layout by up to {lopsided:.0%} of the variance within classes"
    return Finding(lopsided < _LOPSIDED, f"{moves}, and the limit is {_LOPSIDED:.0%}")
