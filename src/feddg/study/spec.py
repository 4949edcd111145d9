"""A study: which candidates, which folds and which seeds. DVC, `run`, `search`, `grid` and Flower each build one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from feddg.bundle.calibrate import answered, positive_class
from feddg.core.files import digest
from feddg.core.progress import say
from feddg.errors import FedDGError
from feddg.metrics.summary import is_uneven
from feddg.records.fit import Fit
from feddg.records.record import Question
from feddg.settings.params import Layer, lookup, merged
from feddg.settings.resolve import Settings, resolve
from feddg.settings.versions import method_version
from feddg.study.controls import alone_requests, merge_alone, with_controls
from feddg.study.default.rules import Decided, Rules, open_fields
from feddg.study.sites import Request, Sites

# The site that is left out, or None for the model that trains on all.
Fold = str | None


@dataclass(frozen=True)
class Candidate:
    """Settings that a study may train with."""

    name: str
    settings: Settings
    # Whether uneven classes at the sources may change it to `balanced`.
    may_balance: bool = False
    # The fields of `Decided` that the default's rules may set, and those rules.
    open: frozenset[str] = frozenset()
    rules: Rules | None = None

    @classmethod
    def of(cls, name: str, layers: Sequence[Layer], *, is_benchmark: bool = False) -> "Candidate":
        """Resolve the layers. A benchmark keeps its paper's metric, and masks or noise keep the counts unknown."""
        settings = resolve(layers)
        return cls(name, settings, not (is_benchmark or "select_by" in merged(layers) or settings.privacy.hides))

    @classmethod
    def family(cls, name: str, layers: Sequence[Layer]) -> "Candidate":
        """Resolve the layers of one of the default's families. What they do not set is left to its rules."""
        settings = resolve(layers)
        return cls(name, settings, open=open_fields(settings, layers))

    def decided(self, decided: Decided) -> Settings:
        """Return the settings with these values, where they are open."""
        return resolve([self.settings.model_dump(), decided.layer(self.open)]) if self.open else self.settings

    def settings_on(self, sites: Sites, sources: Sequence[str]) -> Settings:
        """Return the settings of a fit on these sources. No other site has a say."""
        return self.decided(self.rules.decide(sites.shapes(sources))) if self.rules else self.settings

    @property
    def balanced(self) -> "Candidate":
        """Return the same, with every class counting alike in training and in selection."""
        return Candidate(self.name, resolve([self.settings.model_dump(), {"select_by": "balanced_accuracy"}]))

    @property
    def forms(self) -> list["Candidate"]:
        """Return each candidate that `for_fold` may give."""
        return [self, self.balanced] if self.may_balance else [self]

    def for_fold(self, sites: Sites, fold: Fold) -> "Candidate":
        """Return it as this fold trains it. The held-out site's labels have no say."""
        counts = sites.class_counts(sources_of(sites, fold), self.settings) if self.may_balance else None
        return self.balanced if counts and is_uneven(counts) else Candidate(self.name, self.settings)

    def identity(self, sites: Sites) -> dict[str, str]:
        """Return the hashes by which a table knows its runs. All folds share them, however each was balanced."""
        by_fold = [self.for_fold(sites, fold).settings for fold in (None, *sites.names)]
        distinct = {settings.hash(): method_version(settings) for settings in by_fold}
        setting, version = next(iter(distinct.items()))
        if len(distinct) > 1:
            setting, version = digest(sorted(distinct))[:12], digest(sorted(distinct.values()))[:8]
        given = {} if setting == self.settings.hash() else {"given_setting": self.settings.hash()}
        return {"setting": setting, "method_version": version, **given}


@dataclass(frozen=True)
class Chosen:
    candidate: Candidate
    # What the fold's records say of the choice.
    facts: Mapping[str, object] = field(default_factory=dict)


class Selection(ABC):
    """How each fold gets its settings, from its own source sites alone."""

    # All whose images must be prepared.
    candidates: Sequence[Candidate]

    @abstractmethod
    def choose(self, study: "Study", sites: Sites) -> dict[Fold, Chosen]: ...


class Fixed(Selection):
    """One experiment, as it is given."""

    def __init__(self, candidate: Candidate) -> None:
        self.candidates = [candidate]

    def choose(self, study: "Study", sites: Sites) -> dict[Fold, Chosen]:
        (candidate,) = self.candidates
        identity = candidate.identity(sites)
        return {fold: Chosen(candidate.for_fold(sites, fold), identity) for fold in study.folds(sites)}


@dataclass(frozen=True)
class Study:
    # The label of its runs in the tables.
    name: str
    selection: Selection
    # The sites to leave out in turn. None means all.
    held_out: Sequence[str] | None = None
    seeds: Sequence[int] = (0,)
    # Whether to train a model on all sites too.
    final: bool = False
    # Whether to run the controls. By default they run if every site is left out, or if they take no gradient steps.
    controls: bool | None = False
    # Whether to estimate the gain of adapting even without the controls.
    gains: bool = False
    # Whether `keep_models: auto` keeps the first seed's models.
    keeps_models: bool = False
    draws: bool = False
    caveat: str = ""
    # Its `positive` may be empty, for the rarer of two classes.
    question: Question | None = None

    def __post_init__(self) -> None:
        if not self.seeds or min(self.seeds) < 0:
            raise FedDGError("give one seed or more, none of them negative")
        for settings in (candidate.settings for candidate in self.selection.candidates if self.question):
            if settings.privacy.private or settings.clients.alone:
                cause = "scores without noise" if settings.privacy.private else "one model"
                raise FedDGError(
                    f"a threshold needs {cause}: leave the question out, and use `feddg calibrate` at a site"
                )

    def run(self, sites: Sites) -> list[Fit]:
        """Choose, train and score. Return a fit for each fold and seed, and then any final model."""
        if self.question and self.question.positive not in sites.classes:
            counts = sites.class_counts(sites.names, self.selection.candidates[0].settings)
            positive = positive_class(self.question.positive or None, sites.classes, counts)
            return replace(self, question=self.question.model_copy(update={"positive": positive})).run(sites)
        chosen = self.selection.choose(self, sites)
        self._mention_balancing(chosen)
        requests = self.requests(sites, chosen)
        parts = [alone_requests(sites, request) for request in requests]
        sites.announce(flat := [part for own in parts for part in own])
        done = iter(sites.fit(flat))
        fits = [merge_alone(request, [next(done) for _ in own]) for request, own in zip(requests, parts, strict=True)]
        is_cheap = not any(request.settings.takes_steps for request in requests)
        if self.controls or (self.controls is None and (self.held_out is None or is_cheap)):
            fits = sites.with_gains(requests, with_controls(sites, requests, fits))
        elif self.gains:
            fits = sites.with_gains(requests, fits)
        fits = answered(sites.with_subgroups(fits, self.question), self.question)
        return [
            replace(fit, has_weights=self._keeps(request)).with_facts(
                experiment=self.name, caveat=self.caveat, **chosen[request.held_out].facts
            )
            for request, fit in zip(requests, fits, strict=True)
        ]

    def folds(self, sites: Sites) -> list[Fold]:
        left_out = sites.names if self.held_out is None else list(dict.fromkeys(self.held_out))
        for site in left_out:
            lookup(dict.fromkeys(sites.names), site, "domain")
            if site not in sites.scorable:
                raise FedDGError(f"every image of {site} is also at another site, so none can be scored as unseen")
        return [*left_out, None] if self.final else [*left_out]

    def requests(self, sites: Sites, chosen: Mapping[Fold, Chosen]) -> list[Request]:
        """Return a request for each fold and seed.

        The final model has one seed. Sites that train alone have none.
        """
        return [
            self.request(sites, own.candidate, sources_of(sites, fold), seed)
            for fold, own in chosen.items()
            if fold or not own.candidate.settings.clients.alone
            for seed in (dict.fromkeys(self.seeds) if fold else self.seeds[:1])
        ]

    def request(self, sites: Sites, candidate: Candidate, sources: Sequence[str], seed: int | None = None) -> Request:
        """Return the request to train on `sources`. A fit that may be reported keeps its weights and figures."""
        settings, unseen = candidate.settings_on(sites, sources), sites.unseen_by(sources)
        seed = self.seeds[0] if seed is None else seed
        is_fold = len(unseen) == 1 and not settings.clients.alone
        request = Request(candidate.name, settings, tuple(sorted(sources)), unseen, seed, draws=is_fold and self.draws)
        # A fold's threshold comes from the statistics that are kept with its weights.
        return replace(request, keep_weights=self._keeps(request) or (is_fold and self.question is not None))

    def _keeps(self, request: Request) -> bool:
        """Return whether the request's model is shipped."""
        settings, is_first = request.settings, request.seed == self.seeds[0]
        is_kept = request.held_out and settings.keeps_model(first_seed=is_first, by_default=self.keeps_models)
        return not request.unseen or bool(is_kept and not settings.clients.alone)

    def planned(self, sites: Sites) -> list[Request]:
        """Return the fits that `run` will ask for, if the study has nothing to choose and no controls."""
        requests = self.requests(sites, self.selection.choose(self, sites))
        return list({part.identity: part for request in requests for part in alone_requests(sites, request)}.values())

    def key(self, sites: Sites) -> str:
        """Return a hash that is equal for studies whose models may stand together in one folder."""
        return digest(
            [sites.key(self.request(sites, each, sites.names)) for each in self.selection.candidates],
            self.question and self.question.model_dump(),
        )

    def _mention_balancing(self, chosen: Mapping[Fold, Chosen]) -> None:
        given = {candidate.name: candidate.settings.select_by for candidate in self.selection.candidates}
        if any(own.candidate.settings.select_by != given[own.candidate.name] for own in chosen.values()):
            say(
                "The sources' classes are uneven, so training and selection weigh all classes alike. "
                "Set select_by=accuracy to weigh all images alike."
            )


def sources_of(sites: Sites, fold: Fold) -> list[str]:
    return [site for site in sites.names if site != fold]
