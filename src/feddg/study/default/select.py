"""The default: each fold's source sites alone weigh the members of an ensemble, or choose among families of models."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from feddg.core.files import digest
from feddg.core.progress import say
from feddg.core.text import counted
from feddg.metrics.summary import Metric, merit
from feddg.records.record import Choice, Question, Skipped, Tried
from feddg.settings.versions import method_version
from feddg.study.default import rules
from feddg.study.default.budget import affordable, all_requests, default_minutes
from feddg.study.default.trials import Score, check_may_leave_out, plan_member, plan_network, plan_trial, score_trials
from feddg.study.sites import Sites
from feddg.study.spec import Candidate, Chosen, Fold, Selection, Study, sources_of

# A family that scores this on left-out sources leaves later ones too little to gain for their time.
_ENOUGH = 98.0
# A network with no more than this share would only cost time.
_LEAST_SHARE = 0.05


@dataclass
class _Contest:
    """The families' scores in one fold."""

    metric: Metric
    # How many source sites can be left out in turn.
    left_out: int
    question: Question | None
    scores: dict[str, Score] = field(default_factory=dict)
    # Why a family was not tried, or not taken.
    skipped: dict[str, str] = field(default_factory=dict)
    # An ensemble holds the first family as a member, and is taken without competing.
    ensemble: Candidate | None = None
    # The score of each ensemble's network alone.
    networks: dict[str, Score] = field(default_factory=dict)

    @property
    def ranked_as(self) -> Metric:
        """Return the metric that ranks. A question's rate is a percentage of which more is better."""
        return "accuracy" if self.question and self.left_out else self.metric

    @property
    def best(self) -> str:
        if self.ensemble:
            return self.ensemble.name
        return max(self.scores, key=lambda name: self.scores[name].rank(self.ranked_as))

    @property
    def is_settled(self) -> bool:
        reached = [merit(self.ranked_as, score.value) for score in self.scores.values()]
        return bool(self.left_out) and max(reached, default=0) >= _ENOUGH

    @property
    def rule(self) -> str:
        measure = self.metric.replace("_", " ")
        if self.question and self.left_out:
            free = "specificity" if self.question.sensitivity else "sensitivity"
            measure = f'{free} at {self.question.target} for "{self.question.positive}",'
        if self.ensemble and not self.networks:
            return "fixed weights for its members, which no left-out source site compared"
        aim = f"its members' {measure}" if self.ensemble else f"the best {measure}"
        if self.left_out > 1:
            return f"{aim} with {self.left_out} source sites left out in turn"
        if self.left_out:
            return f"{aim} with one source site left out"
        return f"{aim} on source validation, since there are too few source sites to leave one out"

    def describe(self, minutes: float) -> Choice:
        scores = self.scores | self.networks
        tried = [Tried(experiment=name, score=score.value, loss=score.loss) for name, score in scores.items()]
        skipped = [Skipped(experiment=name, why=why) for name, why in self.skipped.items()]
        return Choice(rule=self.rule, budget_minutes=minutes, chosen=self.best, tried=tried, skipped=skipped)


class Families(Selection):
    """Tries the candidates in order, as far as a budget of minutes goes. A fold takes an ensemble, or else its best."""

    def __init__(self, candidates: Sequence[Candidate], minutes: float | None = None) -> None:
        self.candidates, self._minutes = candidates, minutes
        for candidate in candidates:
            check_may_leave_out(candidate.settings)

    def choose(self, study: Study, sites: Sites) -> dict[Fold, Chosen]:
        # It comes first, since with very many images even the planning takes minutes.
        sites.preview(study.request(sites, replace(self.candidates[0], rules=rules.Rules()), sites.names))
        minutes = default_minutes(sites) if self._minutes is None else self._minutes
        allowed = {each.name: each for each in affordable(study, sites, self.candidates, minutes)}
        first = allowed[self.candidates[0].name]
        _announce(study, sites, list(allowed.values()), minutes)
        if len(allowed) > 1 and not first.settings.takes_steps:
            _show_first_answer(study, sites, first)
        contests = {
            fold: _Contest(
                first.settings.select_by, len(plan_trial(study, sites, first, fold).keys() - {None}), study.question
            )
            for fold in study.folds(sites)
        }
        for name in (candidate.name for candidate in self.candidates):
            if not (candidate := allowed.get(name)):
                for contest in contests.values():
                    contest.skipped[name] = "the budget ends before it"
            elif still_open := _open_to(study, sites, candidate, first, contests):
                (_weigh if candidate.settings.is_ensemble else _try)(study, sites, candidate, first, still_open)
        chosen = {}
        for fold, contest in contests.items():
            candidate, choice = contest.ensemble or allowed[contest.best], contest.describe(minutes)
            assert candidate.rules is not None
            decided = candidate.rules.explain(sites.shapes(sources_of(sites, fold)), candidate.open)
            facts = self._identity(study, minutes) | {"choice": choice.model_copy(update={"decided": decided})}
            chosen[fold] = Chosen(candidate, facts)
        _report(contests)
        return chosen

    def _identity(self, study: Study, minutes: float) -> dict[str, object]:
        """Return the hashes of the runs, which share the rule that chose them and so count as one setting."""
        every = [candidate.settings for candidate in self.candidates]
        fixed = [sorted(candidate.open) for candidate in self.candidates]
        asked = [study.question.positive, str(study.question.target)] if study.question else []
        return {
            "setting": digest([settings.hash() for settings in every], fixed, minutes, *asked)[:12],
            "method_version": digest(list(map(method_version, every)), rules.VERSION)[:8],
        }


def _announce(study: Study, sites: Sites, allowed: Sequence[Candidate], minutes: float) -> None:
    folds, controls = study.folds(sites), study.controls or (study.controls is None and study.held_out is None)
    requests = [
        request
        for candidate in allowed
        for request in all_requests(study, sites, candidate, folds, controls=controls, pooled=sites.can_pool)
    ]
    say(f"Each fold's source sites alone decide on its model, from {', '.join(each.name for each in allowed)}.")
    say(
        f"That takes up to about {counted(max(round(sites.minutes_left(requests)), 1), 'minute')}. "
        f"Its budget is {minutes:g} minutes of two cores without bf16, which --budget changes."
    )


def _show_first_answer(study: Study, sites: Sites, first: Candidate) -> None:
    """Say how the first family does at the held-out sites. No choice reads these scores."""
    fits = sites.fit([study.request(sites, first, sources_of(sites, fold)) for fold in study.folds(sites) if fold])
    metric = first.settings.select_by
    scores = {site: own.selected.get(metric) for fit in fits for site, own in fit.scores.items()}
    if known := {site: score for site, score in scores.items() if score is not None}:
        each = ", ".join(f"{site} {score:.1f}" for site, score in known.items())
        say(
            f"So far, {first.name} alone: {metric.replace('_', ' ')} {fmean(known.values()):.1f} at an unseen site "
            f"({each}). The result follows."
        )


def _open_to(
    study: Study, sites: Sites, candidate: Candidate, first: Candidate, contests: dict[Fold, _Contest]
) -> dict[Fold, _Contest]:
    """Return the contests that go on to the candidate, and note in the others why they do not."""
    cheapest, own = (study.request(sites, each, sites.names) for each in (first, candidate))
    is_free = sites.minutes([cheapest, own]) == sites.minutes([cheapest])
    for contest in contests.values():
        if objection := sites.objection(candidate.name):
            contest.skipped[candidate.name] = objection
        elif contest.ensemble:
            contest.skipped[candidate.name] = f"{contest.best} is taken"
        elif contest.is_settled and not is_free:
            contest.skipped[candidate.name] = f"{contest.best} had reached {_ENOUGH:g}"
    return {fold: contest for fold, contest in contests.items() if candidate.name not in contest.skipped}


def _try(study: Study, sites: Sites, candidate: Candidate, _: Candidate, contests: dict[Fold, _Contest]) -> None:
    plans = [plan_trial(study, sites, candidate, fold) for fold in contests]
    say(f"Trying {candidate.name}: {len({each.sources for plan in plans for each in plan.values()})} fits.")
    for contest, score in zip(contests.values(), score_trials(sites, plans, (), study.question), strict=True):
        assert score is not None
        contest.scores[candidate.name] = score


def _weigh(study: Study, sites: Sites, ensemble: Candidate, first: Candidate, contests: dict[Fold, _Contest]) -> None:
    """Give each fold the ensemble, with the share that its network earns against the first family."""
    assert ensemble.rules is not None
    plans = {
        fold: [plan_member(study, sites, first, fold), plan_network(study, sites, ensemble, fold)]
        for fold, contest in contests.items()
        if not first.settings.takes_steps and contest.ranked_as not in ("ece", "loss")
    }
    weighed = [fold for fold, both in plans.items() if all(both)]
    flat = [plan for fold in weighed for plan in plans[fold]]
    if flat:
        say(f"Weighing the members: {len({each.sources for plan in flat for each in plan.values()})} fits.")
    scores = filter(None, score_trials(sites, flat, (), study.question))
    for fold, contest in contests.items():
        contest.ensemble = ensemble
        if fold not in weighed:
            continue
        frozen, network, contest.left_out = next(scores), next(scores), len(plans[fold][0])
        contest.scores[first.name], contest.networks[f"{ensemble.name}'s network"] = frozen, network
        share = rules.network_share(frozen.value, network.value, contest.left_out)
        why = f"it scores {network.value:.1f} at left-out sources, and the frozen member {frozen.value:.1f}"
        contest.ensemble = replace(ensemble, rules=replace(ensemble.rules, share=share, why_share=why))
        if share <= _LEAST_SHARE:
            contest.ensemble, contest.skipped[ensemble.name] = None, "its network would have next to no weight"


def _report(contests: dict[Fold, _Contest]) -> None:
    for fold, contest in contests.items():
        tried = ", ".join(f"{name} {score.value:.1f}" for name, score in (contest.scores | contest.networks).items())
        taken = contest.best
        if contest.ensemble and contest.ensemble.rules and "share" in contest.ensemble.open:
            taken += f", with {contest.ensemble.rules.share:.0%} for its network"
        say(f"{'On all sites' if fold is None else f'Without {fold}'}: {taken}. On the sources: {tried or 'no trial'}.")
    for name, why in dict.fromkeys(pair for contest in contests.values() for pair in contest.skipped.items()):
        where = "" if all(contest.skipped.get(name) == why for contest in contests.values()) else " in some folds"
        say(f"Not used{where}: {name}, as {why}.")
