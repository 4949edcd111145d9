"""Tunes an experiment's settings. Each fold has a search of its own, which never reads its held-out site."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from feddg.core.files import digest
from feddg.core.progress import say
from feddg.core.ranges import Searchable
from feddg.errors import Diverged, FedDGError, require_extra, suggestion
from feddg.metrics.summary import Metric
from feddg.records.record import Search, Trial
from feddg.settings.params import dotted
from feddg.study.default.trials import Score, check_may_leave_out, plan_trial, score_trials
from feddg.study.sites import Sites
from feddg.study.space import AT_ONCE, Space, Values, optuna_values, random_values
from feddg.study.spec import Candidate, Chosen, Fold, Selection, Study


@dataclass(frozen=True)
class Tuning(Selection):
    """Tries values from a space with the study's first seed, and takes each fold's best."""

    space: Space
    trials: int
    sampler: Literal["random", "optuna"] = "random"
    # Whether a trial is scored on left-out sources, or else on source validation.
    leave_out: bool = False

    def __post_init__(self) -> None:
        start = self.space.candidate({})
        if self.sampler == "optuna":
            require_extra("optuna", "search")
        if self.leave_out:
            check_may_leave_out(start.settings)
        if start.settings.clients.alone:
            raise FedDGError(f"{start.name} trains each site alone, so no one model can be tuned")

    @property
    def candidates(self) -> Sequence[Candidate]:  # type: ignore[override]
        start = self.space.candidate({})
        if start.settings.augment.crops or not {"augment.crop", "augment.translate"} & self.space.ranges.keys():
            return [start]
        # Some trials may crop, and so need the store of originals.
        return [start, self.space.candidate({"augment.translate": True})]

    def choose(self, study: Study, sites: Sites) -> dict[Fold, Chosen]:
        if self.leave_out and len(sites.names) < 3:
            raise FedDGError("--select leave-out needs two source sites beside the held-out one")
        start, seed = self.space.candidate({}), study.seeds[0]
        metrics = {fold: start.for_fold(sites, fold).settings.select_by for fold in study.folds(sites)}
        tried: dict[Fold, list[Trial]] = {fold: [] for fold in metrics}
        say(f"{study.name}: {self._count} trials over {', '.join(self.space.ranges) or 'nothing'}.")
        while asked := [(fold, each) for fold in tried for each in self._next(tried[fold], seed, metrics[fold])]:
            plans = [
                plan_trial(
                    study, sites, self.space.candidate(values).for_fold(sites, fold), fold, leave_out=self.leave_out
                )
                for fold, values in asked
            ]
            say(f"Searching: {len(asked)} trials. If it is stopped, the same command resumes.")
            for (fold, values), score in zip(asked, score_trials(sites, plans, (Diverged,)), strict=True):
                tried[fold].append(Trial(values=values, score=score and score.value, loss=score and score.loss))
        identity, chosen = start.identity(sites), {}
        for fold, trials in tried.items():
            search = self._describe(trials, seed, metrics[fold], f"{study.name}, without {fold}")
            # The rule is what these runs share. Their settings differ from one fold to the next.
            rule = [self.sampler, self._rule(metrics[next(iter(metrics))]), seed, search.ranges]
            setting = digest(identity["setting"], rule, len(trials))[:12]
            facts = {"setting": setting, "method_version": identity["method_version"], "search": search}
            chosen[fold] = Chosen(self.space.candidate(trials[search.chosen].values).for_fold(sites, fold), facts)
        return chosen

    @property
    def _count(self) -> int:
        return self.trials if self.space.ranges else 1

    def _rule(self, metric: Metric) -> str:
        where = "with each source left out in turn" if self.leave_out else "on source validation"
        return f"the best {metric.replace('_', ' ')} {where}"

    def _next(self, trials: Sequence[Trial], seed: int, metric: Metric) -> list[Values]:
        """Return the values to try after `trials`. The first trial is the experiment's own setting."""
        done, ranges = len(trials), self.space.ranges
        if self.sampler == "optuna" and 0 < done < self._count:
            merits = [(trial.values, _rank(trial, metric)[0]) for trial in trials]
            return optuna_values(ranges, seed, merits, min(AT_ONCE, self._count - done))
        numbers = range(done, self._count if self.sampler == "random" else min(AT_ONCE, self._count))
        return [random_values(ranges, seed, number) if number else self.space.start for number in numbers]

    def _describe(self, trials: list[Trial], seed: int, metric: Metric, label: str) -> Search:
        best = max(range(len(trials)), key=lambda number: _rank(trials[number], metric))
        if trials[best].score is None:
            raise FedDGError(f"{label}: every trial diverged. Search lower values of optimizer.lr")
        rule, ranges = self._rule(metric), self.space.describe()
        return Search(sampler=self.sampler, rule=rule, seed=seed, ranges=ranges, chosen=best, trials=trials)


def check_ranges(spaces: Sequence[Space], ranges: Mapping[str, Searchable]) -> None:
    """Refuse a range for a setting that none of the experiments has."""
    if unused := ranges.keys() - {key for space in spaces for key in space.ranges}:
        known = {key: None for space in spaces for key in dotted(space.candidate({}).settings.model_dump())}
        raise FedDGError(f"no experiment has the setting {min(unused)}{suggestion(min(unused), known)}")


def _rank(trial: Trial, metric: Metric) -> tuple[float, float]:
    return (-math.inf, 0) if trial.score is None else Score(trial.score, trial.loss or 0).rank(metric)
