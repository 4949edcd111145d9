"""A study whose sites are remote. The server holds no image: the sites train, validate and score."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch

from feddg.bundle.calibrate import threshold_bin
from feddg.bundle.statistics import write_statistics
from feddg.compute.device import Device
from feddg.core.files import digest, keep_private, write_file
from feddg.core.progress import say
from feddg.core.text import counted
from feddg.data.images.decode import DECODING
from feddg.data.shapes import Shapes
from feddg.errors import FedDGError
from feddg.federation.checkpoint import Checkpoint
from feddg.federation.client import SUMMARY
from feddg.federation.roles import Weights
from feddg.federation.rounds import Trained
from feddg.federation.runtime import Runtime
from feddg.federation.server import withhold_frozen
from feddg.flower.agreement import Agreement
from feddg.flower.bundles.deliver import deliver
from feddg.flower.envelope import BySubgroup, Cut, Model, Offer, Score
from feddg.flower.overview.compare import PAGE, oddities, write_page
from feddg.flower.overview.subgroups import read_subgroups, spelled_alike, subgroups_flaw
from feddg.flower.remote import Post, Remote
from feddg.flower.replies import Expected, scored_reply, scores_flaw
from feddg.flower.summaries import FAMILIARITY, SCORING
from feddg.flower.traffic import Counted, Remembering
from feddg.methods.message import TERMS, Header, Message, loaded, saved
from feddg.metrics.scored import Scored
from feddg.metrics.summary import Summary
from feddg.records.fit import Fit
from feddg.records.record import DataFacts, Hardware, Question, Record
from feddg.settings.resolve import Settings
from feddg.study.cost import Load, minutes_of_loads
from feddg.study.default.rules import Decided
from feddg.study.fit import Fitter, data_facts, settings_key
from feddg.study.output import check_output, publish
from feddg.study.run_store import RunStore
from feddg.study.sites import Request, Sites

# In a fold's folder: the message that had its site score it, for asking by subgroup once its threshold is known.
_ASKED = "scoring.message"
# In the budget, for a site that keeps its counts to itself.
_USUAL_IMAGES = 500


def run_study(agreement: Agreement, post: Post, out: Path) -> list[Record]:
    """Run the study and write what `feddg run` writes, except figures and predictions, which are of single images."""
    study = agreement.study()
    check_output(out)
    if agreement.held_out is None and not study.held_out:
        say("No site is left out, so there is no estimate for an unseen one: its replies could not stay hidden.")
    sites = RemoteSites(agreement, post, keep_private(out / ".work"))
    if not agreement.resolved().privacy.private:
        write_page(out, agreement.name, sites.classes, sites.greetings)
        say(f"The sites, side by side: {out / PAGE}")
    for sentence in oddities(sites.greetings):
        say(f"warning: {sentence}")
    fits = study.run(sites)
    records = publish(out, fits, study.key(sites), published=False) if fits else []
    if any(fit.held_out is None for fit in fits):
        deliver(sites.talk, out / "model")
    say(f"That took {counted(sites.talk.round_trips, 'round trip')} to the sites.")
    return records


class RemoteSites(Sites):
    can_pool = False

    def __init__(self, agreement: Agreement, post: Post, work: Path) -> None:
        """Greet the sites, which must all agree to the terms before anything else."""
        self.agreement, self._work, self._candidates = agreement, work, agreement.candidates()
        settings = self._candidates[0].settings
        # Masks and noise are new in every reply.
        self.talk = Counted(post if settings.privacy.hides else Remembering(post), agreement, agreement.terms())
        self.talk.greet(agreement.sums(settings))
        self.greetings = self.talk.greetings
        for site, own in self.greetings.items():
            if len(own.offers) != len(self._candidates):
                raise FedDGError(f"the reply of the site {site} before the first round is refused: it is no greeting")
        self.names, self.classes = sorted(self.greetings), agreement.labels
        # A family is tried by leaving each source out in turn.
        self.scorable = self.names if agreement.chooses else agreement.folds(settings)
        self.images = sum(own.images or _USUAL_IMAGES for own in self.greetings.values())
        self.has_gpu = all(own.has_gpu for own in self.greetings.values())
        if agreement.chooses and (silent := [site for site, own in self.greetings.items() if not own.images]):
            say(f"The budget counts {_USUAL_IMAGES} images for each site that tells no counts: {', '.join(silent)}.")

    def key(self, request: Request) -> str:
        where = {site: [own.data, own.hardware["precision"]] for site, own in self.greetings.items()}
        scored = [site for site in request.unseen if site in self.scorable]
        own = [request.sources, scored, request.seed, bool(self.agreement.subgroups)]
        return digest(settings_key(request.settings), self.talk.terms, where, *own)

    def class_counts(self, sources: Sequence[str], settings: Settings) -> list[int] | None:
        counts = [self._offer(site, settings).classes for site in sources]
        return [sum(each) for each in zip(*counts, strict=True)] if all(counts) else None

    def shapes(self, sources: Sequence[str]) -> Shapes:
        return sum((self.greetings[site].shapes for site in sources), Shapes())

    def can_validate(self, sources: Sequence[str], settings: Settings) -> bool:
        return any(self._offer(site, settings).validation != 0 for site in sources)

    def minutes(self, requests: Sequence[Request]) -> float:
        return minutes_of_loads([self._load(each) for each in {each.identity: each for each in requests}.values()])

    def objection(self, candidate: str) -> str | None:
        family = self._family(candidate)
        for site, own in self.greetings.items():
            if cause := own.offers[family].declines:
                return f"{site} declines it: {''.join(filter(str.isprintable, cause))}"
        return None

    def with_subgroups(self, fits: Sequence[Fit], question: Question | None) -> list[Fit]:
        """Ask the left-out sites, all of one seed at once. A site that fails costs only the subgroups."""
        if not self.agreement.subgroups:
            return list(fits)
        folds = {(fit.facts.seed, site): fit for fit in fits if (site := fit.held_out)}
        if silent := sorted({site for _, site in folds if not self.greetings[site].has_subgroups}):
            say(f"No subgroups come from {', '.join(silent)}, by their own study or policy.")
        told, check = {}, partial(subgroups_flaw, classes=len(self.classes))
        try:
            for seed in dict.fromkeys(seed for seed, site in folds if site not in silent):
                own = {site: fit for (each, site), fit in folds.items() if each == seed and site not in silent}
                asked = {site: self._by_subgroup(site, fit, question) for site, fit in own.items()}
                for site, reply in self.talk.ask(asked, "while scoring subgroups", check):
                    told[seed, site] = read_subgroups(reply, len(self.classes))
        except FedDGError as error:
            say(f"Going on without subgroups: {error}")
            return list(fits)
        told = dict(zip(told, spelled_alike(list(told.values())), strict=True))
        return [
            fit.with_scores(subgroups=found) if (found := told.get((fit.facts.seed, fit.held_out or ""))) else fit
            for fit in fits
        ]

    def model_of(self, request: Request) -> Model:
        """Return what tells a site which of its own settings the request means."""
        family, settings = self._family(request.experiment), request.settings
        is_balanced = settings.select_by != self._candidates[family].settings.select_by
        decided = Decided.in_settings(settings, self._candidates[family].open)
        alone = settings.clients.alone
        return Model(seed=request.seed, alone=alone, balanced=is_balanced, family=family, decided=decided)

    def data(self) -> DataFacts:
        greetings = self.greetings.items()
        units = {own.group_unit for _, own in greetings if own.group_unit}
        return DataFacts(
            dataset=self.agreement.name,
            data=digest({site: own.data for site, own in greetings})[:12],
            classes=self.agreement.labels,
            decoding=DECODING,
            scales=[scale.model_copy(update={"site": site}) for site, own in greetings for scale in own.scales],
            group_unit=units.pop() if len(units) == 1 else "group",
            skipped=[f"an image at {site}" for site, own in greetings for _ in range(own.skipped)],
            truncated=[],
            # A warning names files, so its text stays at the site.
            warnings=[
                *(
                    f"{site} has {own.warnings} warning(s) about its images, in its log"
                    for site, own in greetings
                    if own.warnings
                ),
                *(f"{site} held back its classes that have too few images" for site, own in greetings if own.withholds),
                *(f"{sentence} (see {PAGE})" for sentence in oddities(self.greetings)),
            ],
        )

    def _family(self, experiment: str) -> int:
        """Return the place of a request's candidate. A control adds a word to its name."""
        names = [candidate.name for candidate in self._candidates]
        return names.index(experiment.split()[0]) if self.agreement.chooses else 0

    def _offer(self, site: str, settings: Settings) -> Offer:
        """Return the site's offer for a family that splits its images as these settings do."""
        return self.greetings[site].offers[[each.settings.split for each in self._candidates].index(settings.split)]

    def _load(self, request: Request) -> Load:
        offers = [self._offer(site, request.settings) for site in request.sources]
        clients = [(sum(own.classes) or _USUAL_IMAGES, own.validation or 0) for own in offers]
        if request.settings.clients.pooled:
            clients = [(sum(train for train, _ in clients), sum(validation for _, validation in clients))]
        scored = sum(self._offer(site, request.settings).scored or _USUAL_IMAGES for site in request.unseen)
        return Load(request.settings, clients, scored, self.images)

    def _by_subgroup(self, site: str, fit: Fit, question: Question | None) -> Message:
        message, start = loaded((fit.folder / _ASKED).read_bytes()), threshold_bin(fit, question)
        cut = (
            Cut(positive=self.classes.index(question.positive), start=start) if question and start is not None else None
        )
        return self.talk.addressed(site, message, BySubgroup(fit=Model.read(message.meta.pop("fit")), cut=cut))

    def _fit_each(self, requests: Sequence[Request], excused: tuple[type[Exception], ...]) -> list[Fit | None]:
        try:
            return list(map(self._fit, requests))
        except excused as error:
            # A site that refuses or is gone would fail the other requests too, each after its timeout.
            say(f"Going on without {len(requests)} runs: {error}")
            return [None] * len(requests)

    def _fit(self, request: Request) -> Fit:
        if not self.can_validate(request.sources, request.settings):
            raise FedDGError("no source site has an image to validate on: some class needs two different images")
        # With the folder in the key, two servers' runs never share a state at a site.
        store = RunStore(self._work, digest(self.key(request), str(self._work.resolve()))[:24], request.keep_weights)
        fit = store.complete(request.label, lambda folder: _RemoteFitter(self, request).run(store.unfinished, folder))
        return fit.with_facts(**data_facts(self.data(), request.settings))


class _RemoteFitter(Fitter):
    def __init__(self, sites: RemoteSites, request: Request) -> None:
        self._sites, self._model = sites, sites.model_of(request)
        parts_width = sites.greetings[request.sources[0]].offers[self._model.family].parts_width
        super().__init__(request, sites.data(), parts_width, Device(torch.device("cpu"), "fp32"))
        self._scores: dict[str, Message] = {}
        self._expected = Expected(self.roles, len(self.data.classes), self.settings.privacy)

    def runtime(self, checkpoint: Checkpoint) -> AbstractContextManager[Runtime]:
        return nullcontext(Remote(self._sites.talk, self.request.sources, self._expected, checkpoint, self._model))

    def can_score(self, site: str) -> bool:
        return site in self._sites.scorable

    def summarise(self, site: str, weights: Weights) -> Summary:
        return Summary.from_arrays(self._ask_scores([site], weights, sampling=False)[site].get(f"{TERMS}/{SUMMARY}"))

    def score(self, site: str, weights: Weights, folder: Path) -> Scored:
        # All unseen sites score the same weights, so one round trip asks them all.
        if not self._scores:
            self._scores = self._ask_scores(list(filter(self.can_score, self.request.unseen)), weights, sampling=True)
        if self._sites.agreement.subgroups and self.request.held_out:
            (message := self._with(weights, SCORING)).meta["fit"] = self._model.model_dump()
            write_file(folder / _ASKED, saved(message))
        return scored_reply(self._scores[site])

    def keep_statistics(self, trained: Trained, checkpoint: Checkpoint, folder: Path) -> None:
        if not self._sites.agreement.flag_unfamiliar or self.settings.privacy.private:
            return
        sources = self.request.sources
        message = self._with(trained.selected, Header(exchange=FAMILIARITY, round=len(trained.curve) + 1))
        remote = Remote(self._sites.talk, sources, self._expected, checkpoint, self._model, "familiarity")
        try:
            replies = remote.exchange(sources, lambda _: message, everyone=True)
            # Under masks, the first reply holds the whole sum.
            sums = [own for _, reply in replies if (own := reply.get(f"{TERMS}/{FAMILIARITY}"))]
            if len(set(map(frozenset, sums))) != 1:
                raise FedDGError(f"the sums of {', '.join(sources)} differ in their names")
        except FedDGError as error:
            say(f"This model will flag no unfamiliar image, and have no threshold: {error}")
        else:
            write_statistics(folder, sums)

    def source_classes(self) -> list[int] | None:
        return self._sites.class_counts(self.request.sources, self.settings)

    def hardware(self) -> Hardware:
        sites = {site: own.hardware for site, own in self._sites.greetings.items()}
        return Hardware.model_validate({**sites[self.request.sources[0]], "sites": sites})

    def _ask_scores(self, sites: Sequence[str], weights: Weights, *, sampling: bool) -> dict[str, Message]:
        talk, message, task = self._sites.talk, self._with(weights, SCORING), Score(fit=self._model, sampling=sampling)
        asked = {site: talk.addressed(site, message, task) for site in sites}
        return dict(talk.ask(asked, "while scoring", partial(scores_flaw, expected=self._expected)))

    def _with(self, weights: Weights, header: Header) -> Message:
        (message := header.message()).put("weights", weights)
        withhold_frozen(message, self.roles)
        return message
