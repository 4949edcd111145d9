"""A first estimate from a sample of the images, while the features of them all are still far off.

It is printed and nothing else: it decides nothing, and no file holds it. The sample's features stay in the cache.
"""

from collections import defaultdict
from functools import reduce
from itertools import zip_longest
from operator import add
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from feddg.compute.device import select_device
from feddg.compute.workers import Workers
from feddg.core.arrays import left_out_together
from feddg.core.progress import say
from feddg.core.seeds import generator
from feddg.data.dataset import Dataset
from feddg.methods.closed_form.fit import SECTIONS, HeadFitOptions, best_head
from feddg.methods.closed_form.moments import Moments
from feddg.metrics.summary import Summary
from feddg.models.probe import Probe
from feddg.pretrained.cache import open_cache
from feddg.pretrained.options import IMAGE_SIZE
from feddg.settings.resolve import Settings
from feddg.study.cost import feature_minutes
from feddg.study.execute import fill_cache
from feddg.study.job import Job

# In minutes: what the sample's features take, and what all must take for it to be worth it.
_SAMPLE_MINUTES, _LONG_MINUTES = 2, 3.5
# From so many images it is judged how much of the cache is filled.
_PROBED = 200


def show_provisional(job: Job, work: Path, workers: Workers, speed: float) -> None:
    """Say how a head on a sample's features scores at sites that it has not seen, unless the real one comes soon.

    `speed` is the workers', against two cores without bf16.
    """
    if job.settings.backbone_type is not Probe or job.settings.encoder is None:
        return
    dataset = job.dataset
    probed = np.unique(np.linspace(0, len(dataset.items) - 1, _PROBED).astype(int))
    lacking = workers.all(_lacking_share, [(dataset, job.settings, work, probed)])[0]
    if feature_minutes(job.settings, round(lacking * len(dataset.items))) <= _LONG_MINUTES * speed:
        return
    settings = job.settings.model_copy(update={"encoder": job.settings.encoder.model_copy(update={"views": 0})})
    rows = sample_rows(dataset, int(_SAMPLE_MINUTES * min(speed, 1) / feature_minutes(settings, 1)))
    say(f"A provisional estimate comes first, from {len(rows):,} images whose features the full run reuses.")
    fill_cache(dataset, settings, work, workers, rows)
    if scores := workers.all(_scores, [(dataset, settings, work, rows)])[0]:
        say(
            f"Provisional: a balanced accuracy of about {fmean(scores):.0f}% at an unseen site "
            f"(the lowest was {min(scores):.0f}%), for the frozen member on that small sample alone. "
            "It decides nothing, and the full run's figure replaces it."
        )


def sample_rows(dataset: Dataset, count: int) -> list[int]:
    """Return so many rows, as evenly over the sites and classes as can be. None is a copy of another site's image."""
    cells, random = defaultdict(list), generator("provisional")
    # Where there are more classes than the sample can hold, each one that it has comes from all of its sites.
    order = dict(zip(dataset.classes, random.permutation(len(dataset.classes)).tolist(), strict=True))
    for row in random.permutation(len(dataset.items)).tolist():
        if not (item := dataset.items[row]).also_at:
            cells[order[item.label], item.domain].append(row)
    in_turn = (row for each in zip_longest(*(cells[cell] for cell in sorted(cells))) for row in each if row is not None)
    return sorted(row for row, _ in zip(in_turn, range(count), strict=False))


def _lacking_share(dataset: Dataset, settings: Settings, work: Path, rows: np.ndarray) -> float:
    assert settings.frozen is not None
    cache = open_cache(settings.frozen, select_device(settings.precision), work)
    return len(cache.missing(dataset.pixels(IMAGE_SIZE, settings.keep_aspect)[rows])) / len(rows)


def _scores(dataset: Dataset, settings: Settings, work: Path, rows: list[int]) -> list[float]:
    """Return the balanced accuracy at each group of sites, of a head that is fitted to the others."""
    assert settings.frozen is not None
    cache = open_cache(settings.frozen, select_device(settings.precision), work)
    features = cache.read(cache.fill(dataset.pixels(IMAGE_SIZE, settings.keep_aspect), rows))
    labels, sites = torch.from_numpy(dataset.labels[rows]), np.array([dataset.items[row].domain for row in rows])
    model = settings.make_model(len(dataset.classes), features.shape[-1])
    model.name_classes(dataset.classes)
    start, ones = model.state_dict(), torch.ones(len(dataset.classes), dtype=torch.float64)
    groups = [torch.from_numpy(np.isin(sites, group)) for group in left_out_together(sorted(set(sites)))]
    moments = [Moments.of_site([(features[group], labels[group])], ones) for group in groups]
    options, scores = HeadFitOptions(balanced=True, shrinks=(0,), scales=(10,)), []
    for group, own in zip(groups, moments, strict=True) if len(groups) > 1 else ():
        others = reduce(add, (each for each in moments if each is not own))
        head = best_head(options, others, [], start["head.weight"], start.get(SECTIONS), generator("provisional"))
        logits = features[group, 0] @ head.weight.T + head.bias
        scores.append(Summary.of(logits.numpy(), labels[group].numpy()).metric("balanced_accuracy"))
    return [score for score in scores if score is not None]
