"""The one way out of a site. A reply passes the policy, the budget, the masks and the audit log, in that order."""

import hashlib
import hmac
import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feddg.errors import FedDGError, require_extra
from feddg.files import digest
from feddg.message import TERMS, Message, loaded, saved, tensor_bytes
from feddg.methods.base import WEIGHTS, Method
from feddg.options import validated
from feddg.privacy import audit
from feddg.privacy.accounting import Plan, RunSettings, epsilon_of, make_plan, merged
from feddg.privacy.journal import Charges, Mask, transaction
from feddg.privacy.masks import Keys, masked, private_key, public_of
from feddg.privacy.noise import Noised
from feddg.privacy.options import PrivacyOptions
from feddg.privacy.policy import Policy, read_policy
from feddg.privacy.summing import MASKED, Attempt, Receipt, is_opening

__all__ = ["AUDIT", "JOURNAL", "Guard", "is_opening", "spent"]

JOURNAL, AUDIT = "journal.sqlite", "audit.jsonl"
# With the weights, these must be equal at all sites, or the masks do not cancel.
_COMMON = ("exchange", "round", "phase", "phase_round", "phase_rounds", "effort")

# The state and the reply.
Outcome = tuple[Message, Message]


@dataclass(frozen=True)
class Guard:
    """For one run at one site. Its errors name no file or count, so the server may see them."""

    keys: Keys
    run: str
    privacy: PrivacyOptions
    plan: Plan
    journal: Path
    log: Path | None = None
    policy: Policy = field(default_factory=Policy)
    methods: tuple[str, ...] = ()

    @classmethod
    def of_site(
        cls, folder: Path, name: str, settings: RunSettings, names: Iterable[str], methods: Sequence[Method], run: str
    ) -> "Guard":
        privacy, policy = settings.privacy, read_policy(folder)
        if privacy.hides:
            require_extra("cryptography", "privacy")
        keys = Keys(name, private_key(folder) if privacy.hides else b"", policy.peers)
        plan = make_plan(settings, methods) if privacy.private else {}
        run = digest(run, settings.model_dump(mode="json"))[:24]
        return cls(keys, run, privacy, plan, folder / JOURNAL, folder / AUDIT, policy, tuple(names))

    def admit(self, images: int, sites: Sequence[str], *, leaves_out: bool = False) -> None:
        """Refuse now what `respond` would refuse later. `leaves_out` is for runs with different sets of sites."""
        with self._logging_refusals("admit"):
            self.policy.check_settings(self.privacy, self.methods)
            self.policy.check_images(images)
            self.policy.check_peers(len(set(sites)) - 1 - leaves_out)
            # Earlier runs are not counted here, since one of them may be the run that is being resumed.
            self._check_budget({})
            if not self.privacy.masking:
                return
            if leaves_out and self.policy.regroup != "always":
                raise FedDGError(
                    "the sums with and without a site would differ by that site's terms, whatever their masks: "
                    "set held_out: [] in the study, or regroup: always in every site's policy"
                )
            if self.keys.peers.get(self.keys.name, own := public_of(self.keys.own)).lower() != own:
                raise FedDGError("the key that its policy pins for itself is not its own")
            for peer in sorted(set(sites) - {self.keys.name}):
                self.keys.shared(peer, "")

    def respond(self, message: Message, compute: Callable[[], Outcome], images: int, *, alone: bool = False) -> Outcome:
        """`compute` answers the message. A reply that is `alone` in its sum gets no mask, and counts as single."""
        name, number = message.meta["exchange"], message.meta["round"]
        with self._logging_refusals(name, round=number):
            self.policy.check_settings(self.privacy, self.methods)
            self.policy.check_images(images)
            attempt = self._attempt(message) if self.privacy.masking and not alone else None
            exchange = digest(self.run, number, name)
            context = self._context(message, attempt) if attempt else ""
            if not self.privacy.private:
                (state, reply), again = compute(), False
                self.policy.check_kinds(audit.kinds_of(reply, alone=alone))
            elif alone or (number, name) not in self.plan:
                raise FedDGError(f"the exchange {name} of round {number} is not one that privacy.epsilon accounts for")
            else:
                (state, reply), again = self._noised_once(exchange, compute)
            if attempt:
                reply = self._masked(reply, exchange, context, attempt.roster)
        facts = {"masked_with": attempt.roster} if attempt else {}
        noise = {"run_epsilon": self.privacy.epsilon, "sent_before": again} if self.privacy.private else {}
        self.record(name, reply, alone=alone, round=number, **facts, **noise)
        return state, reply

    def open(self, message: Message) -> Message:
        """Give up the key of one reply's own mask, unless the server could then subtract two sums."""
        with self._logging_refusals("open"), transaction(self.journal) as journal:
            if (mask := journal.mask(str(message.meta[MASKED]))) is None:
                raise FedDGError("it has no such reply to open, or has opened another of that exchange")
            for other in journal.opened():
                if other.attempt == mask.attempt and other.ticket != mask.ticket:
                    raise FedDGError("it has opened another reply under the same masks")
                if other.roster != mask.roster and self._binds(other, mask):
                    raise FedDGError(
                        f"it has opened a sum with {', '.join(json.loads(other.roster))}, and the difference from this "
                        "one would show a site: see regroup in its policy"
                    )
            journal.open(mask)
        reply = Message(meta={MASKED: {"key": mask.key.hex()}})
        self.record("open", reply, round=message.meta.get("round"), masked_with=json.loads(mask.roster))
        return reply

    def record(self, exchange: str, reply: Message, *, alone: bool = False, **facts: Any) -> None:
        """Before the reply leaves."""
        if self.log:
            sent = {"bytes": reply.size(), "kinds": audit.kinds_of(reply, alone=alone)}
            audit.append(self.log, {"run": self.run, "exchange": exchange, **facts, **sent})

    def disguised(self, fingerprint: str) -> str:
        """It tells whether the images have changed. Their plain hash would confirm a guess at them."""
        return hmac.new(self.keys.own, f"fingerprint {fingerprint}".encode(), "sha256").hexdigest()

    def _attempt(self, message: Message) -> Attempt:
        if MASKED not in message.meta:
            raise FedDGError("privacy.masking is set, and it was asked for a reply without masks")
        attempt = validated(Attempt, message.meta[MASKED])
        if self.keys.name not in attempt.roster or len(set(attempt.roster)) != len(attempt.roster):
            raise FedDGError("the list of sites in the sum lacks it, or names one twice")
        if len(attempt.roster) < (least := max(2, self.privacy.noise_shares)):
            raise FedDGError(f"the masks and privacy.noise_shares need {least} sites in a sum")
        self.policy.check_peers(len(attempt.roster) - 1)
        return attempt

    def _context(self, message: Message, attempt: Attempt) -> str:
        """With other weights for its peers, a server could make their terms zero."""
        weights = hashlib.sha256(tensor_bytes(message.get(WEIGHTS))).hexdigest()
        return digest(self.run, attempt.nonce, [message.meta.get(key) for key in _COMMON], weights)

    def _noised_once(self, exchange: str, compute: Callable[[], Outcome]) -> tuple[Outcome, bool]:
        """Asked again, whatever the message now holds, it gives the stored reply. Fresh noise would average out."""
        with transaction(self.journal) as journal:
            if stored := journal.stored(exchange):
                state, reply = loaded(stored[0]), loaded(stored[1])
            else:
                self._check_budget(journal.charges())
                state, reply = compute()
                if not isinstance(reply, Noised):
                    raise FedDGError("privacy.epsilon is set, and it was asked for a reply that has no noise")
                journal.charge(self.run, self.privacy.unit, merged(self.plan.values()))
                journal.store(exchange, saved(state), saved(reply))
            self.policy.check_kinds(audit.kinds_of(reply))
        return (state, reply), bool(stored)

    def _check_budget(self, charges: Charges) -> None:
        """A run pays for all its releases with the first, so that none stops halfway for lack of budget."""
        budget, releases = self.policy.budget, self.plan.values()
        if budget is None or self.run in charges:
            return
        if any(unit != budget.unit for unit, _ in charges.values()):
            raise FedDGError(f"its earlier runs did not protect each {budget.unit}, so its budget cannot count them")
        earlier = [each for _, own in charges.values() for each in own]
        # The same accounting that calibrated the run, so that a run may take a whole budget.
        if (total := epsilon_of([*earlier, *releases], budget.delta, budget.epsilon)) > budget.epsilon:
            raise FedDGError(f"this run would bring it to ε = {total:.3g}, and its budget is {budget.epsilon:g}")

    def _masked(self, reply: Message, exchange: str, context: str, roster: list[str]) -> Message:
        terms = {name: tensor for name, tensor in reply.tensors.items() if name.startswith(f"{TERMS}/")}
        # Terms that are all zero tell nothing, and recur by chance.
        content = hashlib.sha256(tensor_bytes(terms)).hexdigest() if any(t.any() for t in terms.values()) else exchange
        listed = json.dumps(sorted(roster))
        mask = Mask(secrets.token_hex(8), digest(context, listed), exchange, content, listed, secrets.token_bytes(32))
        hidden, types = masked(terms, self.keys, roster, context, mask.key)
        with transaction(self.journal) as journal:
            journal.add_mask(mask)
            bound = next((json.loads(other.roster) for other in journal.opened() if self._binds(other, mask)), None)
        receipt = Receipt(ticket=mask.ticket, types=types, bound=bound)
        return Message(reply.tensors | hidden, reply.meta | {MASKED: receipt.model_dump(exclude_none=True)})

    def _binds(self, opened: Mask, mask: Mask) -> bool:
        """Whether the two must be in sums of the same sites."""
        regroup = self.policy.regroup
        same_terms = opened.terms == mask.terms and regroup != "always"
        return opened.exchange == mask.exchange or same_terms or regroup == "never"

    @contextmanager
    def _logging_refusals(self, exchange: str, **facts: Any) -> Iterator[None]:
        try:
            yield
        except FedDGError as error:
            if self.log:
                audit.append(self.log, {"run": self.run, "exchange": exchange, **facts, "refused": str(error)})
            raise


def spent(folder: Path) -> str:
    """In words: what the site's private runs have cost together."""
    budget = read_policy(folder).budget
    with transaction(folder / JOURNAL) as journal:
        charges = journal.charges()
    delta, limit = (budget.delta, f", of a budget of {budget.epsilon:g}") if budget else (1e-5, ", with no budget set")
    releases = [each for _, own in charges.values() for each in own]
    epsilon = epsilon_of(releases, delta, budget.epsilon if budget else 4) if releases else 0
    return f"{len(charges)} private run(s) have spent ε = {epsilon:.3g} at δ = {delta:g}{limit}."
