"""The values that a search tries. They follow from its seed and the scores so far, so a search resumes by replaying."""

from collections.abc import Mapping, Sequence
from typing import Any

from feddg.errors import require_extra
from feddg.ranges import Range, Searchable
from feddg.seeds import generator

Values = dict[str, Any]
# So many trials are drawn before any of them is scored, whatever the number of workers.
AT_ONCE = 4


def random_values(space: Mapping[str, Searchable], seed: int, trial: int) -> Values:
    """Each setting has a stream of its own, so that all experiments try the same learning rates."""
    return {
        key: _rounded(among.at(share), among) if isinstance(among, Range) else among[int(share * len(among))]
        for key, among in space.items()
        for share in [generator(seed, "search", key, trial).random()]
    }


def optuna_values(
    space: Mapping[str, Searchable], seed: int, merits: Sequence[tuple[Values, float]], count: int
) -> list[Values]:
    """By Optuna's tree-structured Parzen estimator, from the values so far and their merit: −∞ for a failure."""
    require_extra("optuna", "search")
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions: dict[str, BaseDistribution] = {
        key: FloatDistribution(among.low, among.high, log=among.log)
        if isinstance(among, Range)
        else CategoricalDistribution(range(len(among)))
        for key, among in space.items()
    }
    own_seed = int(generator(seed, "optuna", len(merits)).integers(2**31))
    sampler = optuna.samplers.TPESampler(seed=own_seed, n_startup_trials=1, constant_liar=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for values, merit in merits:
        # The experiment's own values may lie outside the ranges.
        if all(_holds(among, values[key]) for key, among in space.items()):
            places = {k: values[k] if isinstance(a, Range) else list(a).index(values[k]) for k, a in space.items()}
            study.add_trial(optuna.trial.create_trial(params=places, distributions=distributions, value=merit))
    asked = [study.ask(distributions).params for _ in range(count)]
    return [
        {k: _rounded(each[k], a) if isinstance(a, Range) else a[each[k]] for k, a in space.items()} for each in asked
    ]


def _holds(among: Searchable, value: Any) -> bool:
    return value is not None and among.low <= value <= among.high if isinstance(among, Range) else value in among


def _rounded(value: float, among: Range) -> float:
    """To what a reader can copy."""
    return min(max(float(f"{value:.3g}"), among.low), among.high)
