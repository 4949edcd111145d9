"""One family of models at a site: its settings, the images that it may use, and the client that trains it."""

from functools import cached_property
from pathlib import Path
from typing import cast

from feddg.bundle.inputs import Inputs
from feddg.bundle.statistics import site_sums
from feddg.compute.device import select_device
from feddg.data.dataset import Dataset
from feddg.data.split import make_split, scored_rows
from feddg.federation.client import ClientSetup
from feddg.federation.roles import Roles
from feddg.federation.rounds import make_schedule
from feddg.flower.envelope import Model
from feddg.flower.summaries import FAMILIARITY, is_filtered
from feddg.methods.base import WEIGHTS, overrides
from feddg.methods.message import TERMS, Message, Refusal
from feddg.models.base import Backbone
from feddg.privacy.disclosure import Sums, shown_to_sites, small_classes
from feddg.privacy.guard import Guard, Outcome
from feddg.privacy.policy import Policy
from feddg.privacy.spending import Spending
from feddg.settings.resolve import Settings
from feddg.study.controls import for_one_client
from feddg.study.fit import initial_model
from feddg.study.spec import Candidate

# The rows to train on and to validate on.
Sides = dict[str, list[int]]
PLAIN = Model(seed=0, alone=False, balanced=False)


class Family:
    def __init__(self, candidate: Candidate, dataset: Dataset, sites: int, work: Path, *, lazy: bool = False) -> None:
        """`sites` is how many the study has. With `lazy`, it computes only the features that are read."""
        self.candidate, self.settings, self.dataset = candidate, candidate.settings, dataset
        self._sites, self._split = sites, make_split(dataset, self.settings.split)
        self.device = select_device(self.settings.precision)
        self._work, self._lazy = work, lazy
        self._inputs: dict[object, Inputs] = {}
        self.inputs = self.inputs_for(self.settings)
        self._models: dict[tuple[Model, bool], tuple[Backbone, Roles]] = {}

    @cached_property
    def parts_width(self) -> int:
        # One image tells it, so a family that the budget never reaches costs next to nothing.
        return Inputs(self.dataset, self.settings, self.device, self._work, lazy=True).parts_width

    def inputs_for(self, settings: Settings) -> Inputs:
        """Return the inputs of a model. The default's rules may pad its images, or add views."""
        if (key := (settings.keep_aspect, settings.frozen)) not in self._inputs:
            self._inputs[key] = Inputs(self.dataset, settings, self.device, self._work, lazy=self._lazy)
        return self._inputs[key]

    def guard(self, spending: Spending, run: str = "", model: Model = PLAIN) -> Guard:
        """Return a guard with the policy as it is now, so that an owner's change holds from the next message on."""
        # A policy lists the methods that the study names, whether or not the classes turn out to be uneven.
        names = self.settings_for(model.model_copy(update={"balanced": False})).method_types
        settings = self.settings_for(model)
        return Guard.of_site(spending, settings, names, settings.make_methods(), run)

    def shown_to_sites(self, sums: Sums) -> str | None:
        """Say how the other sites could work out what this one sends. Noise protects against them too."""
        settings = self.settings
        schedule = make_schedule(settings.make_methods(), settings)
        return None if settings.privacy.private else shown_to_sites(settings.method_types, schedule, sums)

    def withheld(self, policy: Policy, *, scores: bool = False) -> set[str]:
        """Return the classes too small to be in a reply that the server reads. `scores` is for when it is left out."""
        privacy, items = self.settings.privacy, self.dataset.items
        is_read = scores or any(overrides(kind, "receive") for kind in self.settings.method_types.values())
        # Under noise, no image may decide whether another takes part.
        if privacy.private or (privacy.masking and not is_read):
            return set()
        sides = self.all_sides(scores=scores)
        trained = {items[row].label for row in sides["train"]}
        counted = sides["train"] + [row for row in sides["validation"] if items[row].label not in trained]
        return small_classes((items[row] for row in counted), policy.least_class_images)

    def sides(self, policy: Policy, *, scores: bool = False) -> Sides:
        """Return the rows that its replies are made from."""
        withheld, items = self.withheld(policy, scores=scores), self.dataset.items
        sides = {
            side: [row for row in rows if items[row].label not in withheld]
            for side, rows in self.all_sides(scores=scores).items()
        }
        if withheld and not sides["validation" if scores else "train"]:
            raise Refusal(
                f"each of its classes has fewer training images than the {policy.least_class_images} that its policy "
                "asks for: its owner can add images, or lower least_class_images in policy.yaml"
            )
        return sides

    def all_sides(self, *, scores: bool) -> Sides:
        """Return its rows. A site that is left out validates on all its images, and trains on none."""
        if scores:
            return {"train": [], "validation": scored_rows(self._split, self.dataset.name, self.settings.split)}
        return {side: self._split[self.dataset.name][side] for side in ("train", "validation")}

    def setup(self, sides: Sides, which: Model = PLAIN, *, pretrained: bool = True) -> ClientSetup:
        """Return the client that trains and validates on these rows. The last model is kept for the next message."""
        name, settings = self.dataset.name, self.settings_for(which)
        classes, seed, inputs = len(self.dataset.classes), which.seed, self.inputs_for(settings)
        if not (kept := self._models.get((which, True)) or self._models.get((which, pretrained))):
            model = initial_model(settings, classes, self.parts_width, seed, pretrained=pretrained)
            kept = model.to(self.device.where), Roles(model, freeze_batch_norm=settings.freeze_batch_norm)
            self._models = {(which, pretrained): kept}
        examples = inputs.examples(sides["train"]), inputs.examples(sides["validation"], parts=bool(kept[0].regions))
        return ClientSetup(name, *examples, *kept, classes, settings.make_methods, settings, self.device, seed)

    def forget_model(self) -> None:
        self._models = {}

    def familiarity(self, policy: Policy, setup: ClientSetup, state: Message, message: Message) -> Outcome:
        """Answer with the sums from which a model learns to flag unfamiliar images."""
        # The same images in every fold, or the difference of two sums could be a single image.
        reply = self.familiarity_of(self.sides(policy), setup, message)
        policy.check_images(int(reply.get(f"{TERMS}/{FAMILIARITY}")["count"]))
        return state, reply

    def familiarity_of(self, sides: Sides, setup: ClientSetup, message: Message) -> Message:
        if is_filtered(setup) or self.settings.privacy.private:
            raise Refusal("these sums would go past its noise, or a method's filter")
        setup.model.load_state_dict(setup.roles.with_frozen(message.get(WEIGHTS)))
        settings = cast(Settings, setup.training)
        sums = site_sums(setup.model, self.inputs_for(settings), sides, settings, self._sites)
        (reply := Message()).put_terms(FAMILIARITY, sums)
        return reply

    def settings_for(self, model: Model) -> Settings:
        if model.balanced and not self.candidate.may_balance:
            raise Refusal("its own study does not let the classes' counts change select_by")
        is_closed = any(value is not None and field not in self.candidate.open for field, value in model.decided)
        if is_closed or (model.decided.rounds or 0) > self.settings.rounds:
            raise Refusal("its own study does not leave that setting to the default's rules")
        settings = (self.candidate.balanced if model.balanced else self.candidate).decided(model.decided)
        return for_one_client(settings, alone=True) if model.alone else settings
