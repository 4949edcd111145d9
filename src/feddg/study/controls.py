"""What a federated run is compared with: each source site training alone, and all their images in one place."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from statistics import fmean
from typing import Any

import numpy as np

from feddg.core.progress import say
from feddg.errors import FedDGError
from feddg.federation.options import ClientOptions
from feddg.methods.base import method_type
from feddg.metrics.clustering import score_images
from feddg.metrics.scored import Outcome, Scored, StoredSummary
from feddg.records.fit import Fit, Predictions
from feddg.records.record import Controls, Point, SiteScores, Traffic
from feddg.settings.resolve import Settings
from feddg.study.sites import Request, Sites

# In place of a site's name, for the control that pools them.
_POOLED = None
_ALONE = "each source site trains alone and sends nothing; scores are the means of those models', and counts their sums"


def with_controls(sites: Sites, requests: Sequence[Request], fits: Sequence[Fit]) -> list[Fit]:
    """Return the requests' fits, each fold with its controls' scores. A control that fails is left out."""
    wanted = [control_requests(sites, request, pooled=sites.can_pool) for request in requests]
    if not (flat := [control for own in wanted for control in own.values()]):
        return list(fits)
    say(f"Controls: {len({each.identity for each in flat})} more runs. --no-controls leaves them out.")
    done, joined = iter(sites.try_fits(flat, (FedDGError,))), []
    for request, fit, own in zip(requests, fits, wanted, strict=True):
        scores = {site: _as_control(control.scores[str(request.held_out)]) for site in own if (control := next(done))}
        pooled, methods = scores.pop(_POOLED, None), (request.settings.aggregator, *request.settings.components)
        alone = {str(site): each for site, each in scores.items()}
        controls = Controls(alone=alone, pooled=pooled, without=list(filter(needs_peers, methods)))
        joined.append(fit.with_scores(controls=controls) if alone or pooled else fit)
    return joined


def control_requests(sites: Sites, fold: Request, *, pooled: bool = True) -> dict[str | None, Request]:
    """Return a fold's controls, by the site that trains alone, or None for the sources pooled.

    With one source they would be the fold itself. Of a private run, they would tell of its sources without noise.
    """
    settings, count = fold.settings, fold.settings.clients.per_domain
    if not fold.held_out or len(fold.sources) < 2 or settings.clients.alone or settings.privacy.private:
        return {}
    alone = replace(fold, experiment=f"{fold.experiment} alone", settings=for_one_client(settings, True, count))
    controls: dict[str | None, Request] = {
        site: _on(sites, alone, [site]) for site in fold.sources if sites.can_validate([site], settings)
    }
    if pooled and not settings.clients.pooled:
        together = for_one_client(settings, False, count * len(fold.sources))
        controls[_POOLED] = _on(
            sites, replace(fold, experiment=f"{fold.experiment} pooled", settings=together), fold.sources
        )
    return controls


def for_one_client(settings: Settings, alone: bool, clients: int = 1) -> Settings:
    """Return the settings of a site alone, or else of the sources pooled, with the steps of so many `clients`."""
    changes = {
        "aggregator": "fedavg" if needs_peers(settings.aggregator) else settings.aggregator,
        "components": tuple(name for name in settings.components if not needs_peers(name)),
        "clients": ClientOptions(alone=alone, pooled=not alone),
        "local_steps": settings.local_steps and settings.local_steps * clients,
        "max_steps": settings.max_steps and settings.max_steps * clients,
        "privacy": settings.privacy.model_copy(update={"masking": False}),
        "oracle": False,
    }
    if alone and settings.is_ensemble:
        # A site alone has no other to weigh the members by.
        changes["options"] = settings.options | {"ensemble": settings.options["ensemble"] | {"share": 0.5}}
    return settings.model_copy(update=changes)


def needs_peers(method: str) -> bool:
    kind = method_type(method)
    return kind.federated_only or kind.pooled_only or any(map(needs_peers, kind.requires))


def alone_requests(sites: Sites, fold: Request) -> list[Request]:
    """Return the fits that answer a request: one for each source under `clients.alone`, and else itself."""
    return [_on(sites, fold, [site]) for site in fold.sources] if fold.settings.clients.alone else [fold]


def merge_alone(fold: Request, fits: Sequence[Fit]) -> Fit:
    """Return one fit from those of `alone_requests`. Its metrics are their means, and its counts their sums."""
    if not fold.settings.clients.alone:
        return fits[0]
    site, facts = str(fold.held_out), [fit.facts for fit in fits]
    scores, images = [fit.scores[site] for fit in fits], [fit.predictions[site] for fit in fits]
    stacked = Predictions(
        np.concatenate([each.logits for each in images]),
        np.tile(images[0].labels, len(fits)),
        list(images[0].paths) * len(fits),
        list(images[0].groups) * len(fits),
        [source for source in fold.sources for _ in images[0].paths],
    )
    merged = SiteScores(
        held_out=site,
        n_test=scores[0].n_test,
        selected=_mean_outcome([each.selected for each in scores]),
        last=_mean_outcome([each.last for each in scores]),
        summary=StoredSummary.of(reduce(add, (each.summary.unpacked for each in scores if each.summary))),
        sampling=score_images(stacked.logits, stacked.labels, stacked.groups, len(fits)).sampling,
        models=len(fits),
        copies_left_out=scores[0].copies_left_out,
        controls=Controls(alone=dict(zip(fold.sources, map(_as_control, scores), strict=True)), pooled=None),
    )
    return Fit(facts[0], {site: merged}, fits[0].folder / "no files", predictions={site: stacked}).with_facts(
        sources=list(fold.sources),
        source_classes=np.sum([each.source_classes or [] for each in facts], axis=0).tolist(),
        clients=sum(each.clients for each in facts),
        notes=[*facts[0].notes, _ALONE],
        curve=list(map(_mean_point, zip(*(each.curve for each in facts), strict=True))),
        selected_round=max(each.selected_round for each in facts),
        source_val=fmean(each.source_val for each in facts),
        oracle_accuracy=None,
        bytes=Traffic(up=0, down=0),
        finished=max(each.finished for each in facts),
    )


def _on(sites: Sites, request: Request, sources: Sequence[str]) -> Request:
    """Return the same request for other sources. It is equal whichever fold asks, so folds share the fit."""
    return replace(request, sources=tuple(sources), unseen=sites.unseen_by(sources), keep_weights=False, draws=False)


def _as_control(scores: SiteScores) -> Scored:
    return Scored(selected=scores.selected, sampling=scores.sampling)


def _mean_point(points: Sequence[Point]) -> Point:
    averaged = points[0].model_fields_set & {"loss", "steps", "source_val", "source_loss"}
    means: dict[str, Any] = {key: fmean(getattr(point, key) for point in points) for key in averaged}
    return Point(round=points[0].round, phase=points[0].phase, down={}, up={}, **means)


def _mean_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    def mean(values: Sequence[Any]) -> Any:
        if isinstance(values[0], list):
            return [mean(column) for column in zip(*values, strict=True)]
        return None if values[0] is None else fmean(values)

    means = {key: mean([getattr(each, key) for each in outcomes]) for key in Outcome.model_fields if key != "confusion"}
    return Outcome(confusion=np.sum([each.confusion for each in outcomes], axis=0).tolist(), **means)
