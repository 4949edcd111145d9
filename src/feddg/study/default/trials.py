"""Scores a candidate on a fold's source sites alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from feddg.core.arrays import left_out_together
from feddg.errors import FedDGError
from feddg.metrics.summary import Metric, merit
from feddg.records.record import Question
from feddg.settings.resolve import Settings
from feddg.study.sites import Request, Sites
from feddg.study.spec import Candidate, Fold, Study, sources_of

# The fits that score a candidate, by the source that each leaves out. Under None, source validation scores it.
Plan = dict[Fold, Request]


class Score(NamedTuple):
    value: float
    loss: float

    def rank(self, metric: Metric) -> tuple[float, float]:
        """Return a key by which higher is better. Among equal scores the lower loss wins."""
        return merit(metric, self.value), -self.loss


def plan_trial(study: Study, sites: Sites, candidate: Candidate, fold: Fold, *, leave_out: bool = True) -> Plan:
    """Return the fits that leave each of the fold's sources out, or else the fold's own fit.

    A fit leaves out the held-out site's group and one more, so that all folds together need ten fits at most.
    """
    sources, groups, plan = sources_of(sites, fold), left_out_together(sites.names), Plan()
    groups = [group for group in groups if fold not in group]
    for group in groups if leave_out else ():
        others = [site for other in groups if other != group for site in other]
        if others and sites.can_validate(others, candidate.settings):
            plan |= {site: study.request(sites, candidate, others) for site in group if site in sites.scorable}
    return plan or {None: study.request(sites, candidate, sources)}


def plan_member(study: Study, sites: Sites, member: Candidate, fold: Fold) -> Plan:
    """Return the fits that score a member of an ensemble at left-out sources, which may be none.

    The model of all sites goes by the folds' trials, and so needs no fit of its own for this.
    """
    if fold:
        return {site: fit for site, fit in plan_trial(study, sites, member, fold).items() if site}
    groups = left_out_together(sites.names)
    return {
        site: fit
        for group, before in zip(groups, [groups[-1], *groups], strict=False)
        for site, fit in plan_trial(study, sites, member, before[0]).items()
        if site in group
    }


def plan_network(study: Study, sites: Sites, ensemble: Candidate, fold: Fold) -> Plan:
    """Return the fits that score an ensemble's network alone, which are none if its share is given."""
    if ensemble.rules is None or "share" not in ensemble.open:
        return {}
    return plan_member(study, sites, replace(ensemble, rules=replace(ensemble.rules, share=1.0)), fold)


def score_trials(
    sites: Sites, plans: Sequence[Plan], excused: tuple[type[Exception], ...] = (), question: Question | None = None
) -> list[Score | None]:
    """Fit all the plans at once, and return each one's score. It is None if a fit failed with an excused error.

    With a question, a score at left-out sources is the rate that the question leaves free, where the other is met.
    """
    done = iter(sites.try_fits([request for plan in plans for request in plan.values()], excused))
    scores: list[Score | None] = []
    for plan in plans:
        fits = {site: fit for site in plan if (fit := next(done))}
        metric = next(iter(plan.values())).settings.select_by
        if len(fits) < len(plan):
            scores.append(None)
        elif None in fits:
            point = fits[None].facts.selected_point
            scores.append(Score(point.source_score(metric) or 0, point.source_loss or 0))
        else:
            # Two folds may share a fit, and each reads its own source's score alone. The sites are pooled, so that a
            # class with one image at some site does not decide.
            summaries = [fit.scores[str(site)].summary for site, fit in fits.items()]
            pooled = reduce(add, (summary.unpacked for summary in summaries if summary))
            own = pooled.histograms[sites.classes.index(question.positive)] if question else None
            value = question.target.other_rate(own) if question and own is not None else pooled.metric(metric)
            scores.append(Score(value or 0, pooled.metric("loss") or 0))
    return scores


def check_may_leave_out(settings: Settings) -> None:
    if settings.privacy.private:
        raise FedDGError(
            "scores at left-out sources have no noise, so a private run cannot choose by them: "
            "name an --experiment, or search on source validation"
        )
