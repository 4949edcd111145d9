"""What the default's budget allows: which families, whether views, and how large a network's input."""

from collections.abc import Sequence
from dataclasses import replace

from feddg.study.controls import control_requests
from feddg.study.cost import feature_minutes
from feddg.study.default.rules import SIZES, Rules
from feddg.study.default.trials import plan_network, plan_trial
from feddg.study.sites import GPU_SPEEDUP, Request, Sites
from feddg.study.spec import Candidate, Fold, Study, sources_of

# The default budget: so many minutes for each so many images.
_MINUTES, _IMAGES = 20, 1500
_LARGEST_ON_CORES, _FEWER_ROUNDS = 128, (4, 3, 2)
# With more images than this, a shifted view of each no longer helps the frozen member.
_FEW_IMAGES = 500


def default_minutes(sites: Sites) -> float:
    return round(_MINUTES * max(sites.images / _IMAGES, 1)) * (GPU_SPEEDUP if sites.has_gpu else 1)


def affordable(study: Study, sites: Sites, candidates: Sequence[Candidate], minutes: float) -> list[Candidate]:
    """Return the first family and as many more as fit, each with its rules.

    It counts every fold and control, whichever are asked for, so that a fold's model does not depend on that.
    """
    has_room = sites.images < _FEW_IMAGES and 2 * feature_minutes(candidates[0].settings, sites.images) <= minutes
    common, folds = Rules(views=1 if has_room else 0, has_gpu=sites.has_gpu), (None, *sites.names)
    allowed: list[Candidate] = []
    requests: list[Request] = []
    for candidate in candidates:
        ladder = _from_costliest(candidate, common)
        for rules in ladder:
            ruled = replace(candidate, rules=rules)
            # The pooled control counts even where it cannot run, so that a federation gets the same models.
            more = all_requests(study, sites, ruled, folds, controls=True, pooled=True)
            is_first = not allowed and rules == ladder[-1]
            if is_first or sites.minutes([*requests, *more]) <= max(minutes, sites.minutes(requests)):
                allowed, requests = [*allowed, ruled], [*requests, *more]
                break
        else:
            break
    return allowed


def _from_costliest(candidate: Candidate, common: Rules) -> list[Rules]:
    """Return the rules to try. An ensemble's network first gets a smaller input, and then fewer rounds."""
    rounds, sizes = candidate.settings.rounds, [size for size in SIZES if common.has_gpu or size <= _LARGEST_ON_CORES]
    fewer = [each for each in _FEWER_ROUNDS if each < rounds] if "rounds" in candidate.open else []
    steps = [(size, rounds) for size in (sizes[::-1] if "size" in candidate.open else sizes[:1])]
    return [replace(common, largest=size, rounds=count) for size, count in [*steps, *((SIZES[0], n) for n in fewer)]]


def all_requests(
    study: Study, sites: Sites, candidate: Candidate, folds: Sequence[Fold], *, controls: bool, pooled: bool
) -> list[Request]:
    """Return the fits that these folds need if they take the candidate."""
    requests = []
    for fold in folds:
        own = study.request(sites, candidate, sources_of(sites, fold))
        if candidate.settings.is_ensemble:
            trials = plan_network(study, sites, candidate, fold)
        else:
            trials = plan_trial(study, sites, candidate, fold)
        requests += [own, *trials.values()]
        requests += control_requests(sites, own, pooled=pooled).values() if controls else []
    return requests
