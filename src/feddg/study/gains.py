"""What `feddg adapt` would gain at each held-out site. It uses that site's images, so it is no unseen-site score."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from feddg.bundle.adapt import MOST_IMAGES, has_no_upright
from feddg.bundle.adaptation import with_labels
from feddg.bundle.inputs import Inputs
from feddg.bundle.offset import site_offset
from feddg.compute.device import select_device
from feddg.compute.workers import Workers
from feddg.core.files import read_json, write_file
from feddg.core.seeds import generator
from feddg.errors import FedDGError
from feddg.metrics.summary import Summary
from feddg.models.inference import predict_logits
from feddg.records.fit import WEIGHTS, Fit
from feddg.records.record import Adapted
from feddg.settings.versions import script_hash
from feddg.study.job import Job

_PER_CLASS = 5
# Of the labelled images. A model that must run its network again for each gets one.
_DRAWS = 5


def with_gains(jobs: Sequence[Job], fits: Sequence[Fit], work: Path, workers: Workers) -> list[Fit]:
    """Return the jobs' fits, with the gain of adapting each that left a site out and kept its model."""
    wanted = [place for place, fit in enumerate(fits) if fit.has_weights and fit.held_out]
    gains = dict(zip(wanted, workers.all(_cached, [(jobs[p], fits[p].folder, work) for p in wanted]), strict=True))
    return [fit.with_scores(adapted=gains[place]) if gains.get(place) else fit for place, fit in enumerate(fits)]


def _cached(job: Job, folder: Path, work: Path) -> Adapted | None:
    file = work / "gains" / f"{folder.name}-{script_hash(Path(__file__))}.json"
    if not file.exists():
        try:
            write_file(file, _estimate(job, folder, work).model_dump_json())
        except FedDGError:  # This model cannot be adapted, or this site has too few images to spare some.
            write_file(file, "null")
    return (stored := read_json(file)) and Adapted.model_validate(stored)


def _estimate(job: Job, folder: Path, work: Path) -> Adapted:
    device, random = select_device(job.settings.precision), generator(job.seed, str(job.held_out), "gains")
    inputs, weights = Inputs(job.dataset, job.settings, device, work), load_file(folder / WEIGHTS)
    model = job.settings.make_model(len(job.dataset.classes), inputs.parts_width, pretrained=False)
    model.to(device.where).eval()
    rows = random.permutation(job.unseen_rows)[:MOST_IMAGES]
    site, labels = inputs.examples(rows.tolist(), parts=bool(model.regions)), job.dataset.labels[rows]

    model.load_state_dict(weights)
    logits = {"before": predict_logits(model, site, device)}
    offset = site_offset(logits["before"].double().numpy())
    logits["unlabelled"] = logits["before"] - offset.part * torch.from_numpy(offset.logits)
    summaries: dict[str, list[Summary]] = {"before": [], "unlabelled": [], "labelled": []}
    # Labels change only the heads on an encoder, so one pass over the images serves all draws.
    with torch.no_grad():
        batches = site.in_order(device.where, 16) if model.reads_encoder and not model.reads_tokens else ()
        vectors = [model.forward_features(batch) for batch in batches]
    for _ in range(draws := 1 if (job.settings.image_size or model.reads_tokens) and not vectors else _DRAWS):
        given, scored = draw_labelled(labels, site.groups, random)
        model.load_state_dict(weights)
        with_labels(model, [site.load(given, device.where)], random, turn=has_no_upright(job.settings.options))
        with torch.no_grad():
            after = model.forward_head(torch.cat(vectors)) if vectors else predict_logits(model, site, device)
        logits["labelled"] = after.cpu()
        for way, each in summaries.items():
            each.append(Summary.of(logits[way][scored].numpy(), labels[scored]))
    metrics = {way: reduce(add, each).metrics() for way, each in summaries.items()}
    return Adapted.model_validate(metrics | {"per_class": _PER_CLASS, "draws": draws})


def draw_labelled(labels: np.ndarray, groups: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions to label, at most half of a class, and those to score, which are of other patients."""
    by_class = [random.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    given = np.concatenate([each[: min(_PER_CLASS, len(each) // 2)] for each in by_class])
    scored = np.flatnonzero(~np.isin(groups, groups[given]))
    if not len(given) or not len(scored):
        raise FedDGError("the site has too few images to adapt on some and score the others")
    return given, scored
