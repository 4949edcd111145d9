"""A site: its own images, settings and state. It obeys its own copy of the study, whatever a message says."""

import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from filelock import FileLock, Timeout

from feddg.bundle.inputs import image_sizes
from feddg.compute.device import keep_freed_memory
from feddg.core.files import digest, keep_private, work_directory, write_file
from feddg.core.progress import say
from feddg.data.dataset import Dataset
from feddg.data.ingest import ingest
from feddg.data.listing.columns import ColumnNames, columns_of
from feddg.data.listing.files import Listing
from feddg.data.shapes import Shapes
from feddg.data.sources import Opened, open_data
from feddg.errors import Diverged, FedDGError
from feddg.federation.client import ClientSetup
from feddg.federation.rounds import make_schedule
from feddg.federation.runtime import respond
from feddg.federation.server import headers_of
from feddg.flower.agreement import Agreement, read_agreement
from feddg.flower.bundles.deliver import keep
from feddg.flower.bundles.evaluate import Evaluator
from feddg.flower.envelope import (
    ENVELOPE,
    REFUSED,
    BySubgroup,
    Envelope,
    Evaluate,
    Exchange,
    Greet,
    Keep,
    Model,
    Score,
)
from feddg.flower.family import Family
from feddg.flower.overview import subgroups
from feddg.flower.overview.greeting import greeting_of
from feddg.flower.overview.profile import Profile, measure_some, profile_of
from feddg.flower.summaries import FAMILIARITY, SCORING, is_filtered, sampling_of
from feddg.flower.traffic import HELD, without_held
from feddg.flower.trust import check_trust
from feddg.methods.base import WEIGHTS
from feddg.methods.message import Damaged, Header, Message, Refusal, read_saved, saved
from feddg.models.inference import predict_logits
from feddg.privacy import audit
from feddg.privacy.audit import AUDIT, COUNTS, PROFILE, SCORES, SUBGROUPS, Entry
from feddg.privacy.disclosure import Sums
from feddg.privacy.guard import Guard, Outcome
from feddg.privacy.policy import Policy, read_policy
from feddg.privacy.secure_sum_server import is_opening
from feddg.privacy.spending import IMAGES, Spending, site_name
from feddg.study.default.rules import Decided


def trusted_agreement(folder: Path, allowed: Collection[str]) -> Agreement:
    check_trust(agreement := read_agreement(folder), allowed)
    return agreement


@contextmanager
def opened_site(
    folder: Path,
    data: Path,
    allowed: Collection[str],
    columns: ColumnNames,
    *,
    skip_unreadable: bool,
    trains: bool = True,
) -> Iterator["Site"]:
    """Prepare a site from its data, and lock its folder. Without `trains` it only evaluates."""
    # A mistake in the folder is named before a large archive is unpacked.
    site_name(folder)
    columns = columns_of(columns).model_copy(update={"subgroup_columns": trusted_agreement(folder, allowed).subgroups})
    read_policy(folder)
    try:
        lock = FileLock(keep_private(folder / ".work") / "lock").acquire(timeout=0)
    except Timeout as error:
        raise FedDGError(f"another feddg is using {folder}: stop it first") from error
    open_images = partial(open_data, data, folder / ".work", one_site=True, columns=columns)
    with lock:
        with open_images() as opened:
            if len(found := sorted({image.domain for image in opened.listing.images})) > 1:
                raise FedDGError(f"{data} holds {found[0]} and {found[1]}: give this site's own <class>/<image> folder")
            ingest_site(folder, opened.listing, allowed, skip_unreadable=skip_unreadable, trains=trains)
        yield Site(folder, allowed, open_images, trains=trains)


def ingest_site(
    folder: Path, listing: Listing, allowed: Collection[str] = (), *, skip_unreadable: bool = False, trains: bool = True
) -> None:
    """Decode the site's images into its folder. Training needs their files no longer."""
    name, candidates = site_name(folder), trusted_agreement(folder, allowed).candidates()
    listing = replace(listing, images=[replace(found, domain=name) for found in listing.images])
    # The other sites' images may call for padding.
    every = [each.decided(Decided(keep_aspect=pads)) for each in candidates for pads in (False, True)]
    sizes, private = set().union(*map(image_sizes, every if trains else ())), every[0].privacy.private
    dataset = ingest(name, listing, sizes, folder / IMAGES, skip_unreadable=skip_unreadable, private=private)
    if trains and not private:
        measure_some(dataset, listing)


class Site:
    """Answers the server. It keeps in memory only what it can make again, so it may be killed at any time."""

    def __init__(
        self,
        folder: Path,
        allowed: Collection[str] = (),
        open_images: Callable[[], Opened] | None = None,
        *,
        trains: bool = True,
    ) -> None:
        """Fill the first family's cache and try the others', so that any mistake shows here and not at the server."""
        keep_freed_memory()
        self.folder, self.agreement = folder, trusted_agreement(folder, allowed)
        self.settings = settings = self.agreement.resolved()
        self._terms, self.dataset = self.agreement.terms() if trains else {}, Dataset(folder / IMAGES)
        if unknown := set(self.dataset.classes) - set(self.agreement.labels):
            raise FedDGError(f"this site has the class {min(unknown)!r}, which the study does not list")
        if self.dataset.scales and settings.privacy.private:
            raise FedDGError("this site's images share a scale, which differential privacy forbids: start it again")
        self.dataset.classes, self.work = self.agreement.labels, work_directory(folder / ".work")
        self._allowed = allowed
        self.evaluator = Evaluator(folder, self.dataset, allowed, settings.privacy, open_images)
        candidates = self.agreement.candidates() if trains else []
        self.families = [Family(each, self.dataset, len(self.agreement.sites), self.work) for each in candidates]
        _ = [family.inputs.keys for family in self.families[:1]], [family.parts_width for family in self.families]

    @cached_property
    def spending(self) -> Spending:
        return Spending(self.folder).gather()

    @property
    def may_be_left_out(self) -> bool:
        """Say whether it scores models. Where replies are hidden, its own study must list it in `held_out`."""
        return not self.settings.privacy.hides or self.dataset.name in self.agreement.folds(self.settings)

    def answer(self, message: Message) -> Message:
        """Return the reply, or why there is none. Of an error, only a refusal's words leave the site."""
        exchange = str(message.meta.get("exchange", "greet"))
        held = message.meta.pop(HELD, None)
        try:
            reply = without_held(self._answer(message), held)
        except Refusal as refusal:
            say(f"Refused: {refusal}")
            cause = str(refusal)
        except Diverged as error:
            say(f"Failed: {error}")
            cause = "its loss is NaN or infinite: try a lower optimizer.lr"
        except Exception:  # Its words may name a file, a folder or a patient.
            traceback.print_exc()
            cause = "it failed, and its own log has the cause"
        else:
            say(f"Answered {exchange!r} in round {message.meta.get('round', 0)!r} with {reply.size():,} bytes.")
            return reply
        audit.append(self.folder / AUDIT, Entry(exchange=exchange, refused=cause))
        return Message(meta={REFUSED: cause})

    def admit(self, family: Family, sums: Sums) -> None:
        """Refuse now what it would refuse of this family later."""
        guard = family.guard(self.spending)
        policy, own = guard.policy, self.agreement.sums(self.settings)
        guard.admit(len(family.sides(policy)["train"]), self.agreement.sites, leaves_out=sums.leaves_out)
        # The server's copy of the study may show more of this site than its own does.
        for each in (own, sums):
            policy.check_shown_to_sites(family.shown_to_sites(each))
        if self.agreement.chooses:
            policy.check_peers(min(own.fewest_sites, sums.fewest_sites) - 1)
            policy.check_kinds([SCORES, WEIGHTS] if family.settings.takes_steps else [SCORES])

    def tells_counts(self, policy: Policy) -> bool:
        return not self.settings.privacy.hides and policy.allows(COUNTS)

    def profile(self, policy: Policy) -> Profile | None:
        """Return the profile of its images, if its study and policy would let that leave."""
        if self.settings.privacy.private or not policy.allows(PROFILE):
            return None
        withheld = set().union(*(family.withheld(policy) for family in self.families))
        return profile_of(self.dataset, withheld, policy.least_class_images)

    def shapes(self, policy: Policy) -> Shapes:
        """Return the summed sizes of its images, without the classes that are held back."""
        withheld = set().union(*(family.withheld(policy) for family in self.families))
        return Shapes.of_site([item for item in self.dataset.items if item.label not in withheld])

    def sends_subgroups(self, policy: Policy) -> bool:
        return bool(self.agreement.subgroups) and self.may_be_left_out and policy.allows(SUBGROUPS)

    def _answer(self, message: Message) -> Message:
        if ENVELOPE not in message.meta:
            raise Refusal("that is no message of a feddg study, and this site runs no app")
        envelope = Envelope.read(message.meta.pop(ENVELOPE))
        if envelope.site != self.dataset.name:
            raise Refusal(f"its key is that of {envelope.site!r}, and its folder has another name")
        if isinstance(task := envelope.task, Evaluate):
            return self.evaluator.answer(task, message)
        if not self.families:
            raise Refusal("it was started with --evaluate-only")
        self._check_terms(envelope)
        if isinstance(task, Greet):
            return self._greet(task, envelope)
        if isinstance(task, Keep):
            return self._keep(message)
        fit = task.fit
        family = self._family(fit)
        if fit.alone and self.settings.privacy.hides:
            raise Refusal("it does not train alone in a study with masks or noise")
        run = task.run if isinstance(task, Exchange) else None
        guard = family.guard(self.spending, digest(run, fit.seed, fit.alone), fit)
        self._fingerprint(guard, envelope)
        if is_opening(message):
            return guard.open(message)
        self._check_header(message.header, task)
        sides = family.sides(guard.policy, scores=not isinstance(task, Exchange))
        # Frozen weights do not travel, so the site needs its own.
        setup = family.setup(sides, fit, pretrained="frozen" in message.meta)
        message.tensors = {name: tensor.to(setup.device.where) for name, tensor in message.tensors.items()}
        if not isinstance(task, Exchange):
            return self._score(guard, setup, task, message, sides["validation"])
        if fit.alone:
            guard.policy.check_peers(0)
            guard.policy.check_shown_to_sites("they are sent a model of its images alone")
        guard.policy.check_shown_to_sites(family.shown_to_sites(self.agreement.sums(self.settings)))
        return self._exchange(guard, setup, task, message)

    def _family(self, fit: Model) -> Family:
        """Return the family that is meant, and free the others' models."""
        if fit.family >= len(self.families):
            raise Refusal("its own study has no such family of models")
        for other in (*self.families[: fit.family], *self.families[fit.family + 1 :]):
            other.forget_model()
        return self.families[fit.family]

    def _greet(self, task: Greet, envelope: Envelope) -> Message:
        guard = self.families[0].guard(self.spending)
        greeting = greeting_of(self, guard.policy, task.sums, self._fingerprint(guard, envelope))
        reply = Message(meta=greeting.model_dump(exclude_defaults=True))
        guard.record(Entry(exchange="greet"), reply)
        return reply

    def _keep(self, message: Message) -> Message:
        guard = self.families[0].guard(self.spending)
        # A site that would not have trained takes no files either.
        guard.policy.check_settings(guard.privacy, guard.methods)
        keep(message, self.folder, self._allowed)
        guard.record(Entry(exchange=message.header.exchange), reply := Message())
        return reply

    def _fingerprint(self, guard: Guard, envelope: Envelope) -> str:
        """Return a hash of the images that it answers with, and refuse if the run began with others."""
        withheld = [
            sorted(each.withheld(guard.policy, scores=scores)) for each in self.families for scores in (False, True)
        ]
        data = digest(self.dataset.digest, withheld) if any(withheld) else self.dataset.digest
        data = guard.disguised(data) if guard.privacy.hides else data
        if envelope.data not in (None, data):
            raise Refusal("its images have changed since the run began")
        return data

    def _score(
        self, guard: Guard, setup: ClientSetup, task: Score | BySubgroup, message: Message, rows: list[int]
    ) -> Message:
        def compute() -> Outcome:
            # It loads the weights, and checks the frozen ones.
            state, reply = respond(setup, Message(), message)
            if isinstance(task, BySubgroup):
                return state, self._by_subgroup(guard.policy, setup, task, rows)
            if task.sampling and not is_filtered(setup) and guard.policy.allows(COUNTS):
                reply.meta |= sampling_of(setup)
            return state, reply

        if not self.may_be_left_out:
            raise Refusal("its scores would leave it unmasked, and its own study.yaml does not list it in held_out")
        return guard.respond(message, compute, len(setup.validation), alone=True)[1]

    def _by_subgroup(self, policy: Policy, setup: ClientSetup, task: BySubgroup, rows: list[int]) -> Message:
        if not self.agreement.subgroups or is_filtered(setup):
            raise Refusal("its own study lists no subgroups, or they would go past a method's filter")
        logits, labels = predict_logits(setup.model, setup.validation, setup.device).numpy(), self.dataset.labels[rows]
        items, least = [self.dataset.items[row] for row in rows], policy.least_subgroup_patients
        return Message(meta={subgroups.KEY: subgroups.subgroup_scores(items, logits, labels, least, task.cut)})

    def _exchange(self, guard: Guard, setup: ClientSetup, task: Exchange, message: Message) -> Message:
        """Answer from the numbered state that the server names, so that a message or a round may come twice."""
        states, state = self.folder / ".work/states" / guard.run, Message()
        if task.state:
            try:
                state = read_saved(states / f"{task.state}.state", setup.device.where)
            except (FileNotFoundError, Damaged) as error:
                raise Refusal("its state of this run is lost or damaged: restore it, or use another --out") from error
        compute = (
            partial(self.families[task.fit.family].familiarity, guard.policy) if task.kind == FAMILIARITY else respond
        )
        state, reply = guard.respond(message, partial(compute, setup, state, message), len(setup.train))
        if task.state is not None:
            write_file(states / f"{task.state + 1}.state", saved(state))
        for path in states.glob("*.state"):
            if int(path.stem) < task.committed:
                path.unlink()
        return reply

    def _check_header(self, header: Header, task: Score | BySubgroup | Exchange) -> None:
        """Refuse a round, an exchange or a number of steps that the site's own study does not have."""
        settings = self.families[task.fit.family].settings_for(task.fit)
        schedule = make_schedule(settings.make_methods(), settings)
        if not isinstance(task, Exchange):
            planned = [SCORING]
        elif task.kind == FAMILIARITY:
            planned = [Header(exchange=FAMILIARITY, round=len(schedule) + 1)]
        else:
            planned = headers_of(schedule, header.round - 1) if 1 <= header.round <= len(schedule) else []
        if header not in planned:
            raise Refusal(f"its own study has no such exchange {header.exchange!r} in round {header.round}")

    def _check_terms(self, envelope: Envelope) -> None:
        """Refuse terms that differ from its own. Its own text stays here, since it may be a path."""
        for term in envelope.terms | self._terms:
            if (own := self._terms.get(term)) == (theirs := envelope.terms.get(term)):
                continue
            say(f"Here, {term} is {own!r}.")
            if term not in envelope.terms:
                raise Refusal("it has a setting that the server lacks, which its own log names")
            shown = repr(own) if isinstance(own, int | float | None) else "different"
            raise Refusal(f"{term} is {shown} there, and {theirs!r} at the server")
