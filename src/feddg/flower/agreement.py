"""What the server and the sites agree on. Each holds its own copy, and a site obeys only its own."""

from pathlib import Path

from pydantic import Field, NonNegativeInt

from feddg.bundle.calibrate import question_of
from feddg.core.files import digest
from feddg.core.schema import Options, validated
from feddg.errors import FedDGError
from feddg.flower.envelope import Terms
from feddg.pretrained.hub import weights_digest
from feddg.privacy.disclosure import Sums
from feddg.privacy.options import PrivacyOptions
from feddg.records.record import Question
from feddg.settings.experiments import experiment_layers, family_layers
from feddg.settings.params import AUTO, Layer, dotted, lookup, nested, read_params, read_yaml
from feddg.settings.resolve import Settings
from feddg.settings.versions import code_hash
from feddg.study.default.select import Families
from feddg.study.spec import Candidate, Fixed, Study

STUDY = "study.yaml"
LOOPBACK = "127.0.0.1"


class Agreement(Options):
    # The name of the data set in the report.
    name: str = "study"
    # The `host:port` at which the sites reach the server.
    server: str = Field(pattern=r"^[\w.-]+:\d+$")
    # The names of the sites.
    sites: tuple[str, ...] = Field(min_length=2)
    # The names of the classes. A site may lack a class, but may not add one.
    classes: tuple[str, ...] = Field(min_length=2)
    # The experiment to run. With `auto`, each fold's source sites shape the default model, as in `feddg run`.
    experiment: str
    # Changes to its settings, with dotted keys as after `-S`.
    settings: Layer = {}
    # With `auto`: the minutes of two cores for choosing. By default 20 for each 1,500 images, and 100 times that if
    # every site has a GPU.
    budget: float | None = Field(None, ge=0)
    # The class that the study's question is about. By default the rarer of two.
    positive: str | None = None
    # Set a threshold to find this share of the positive class.
    sensitivity: float | None = None
    # Set a threshold to clear this share of the other images, in place of `sensitivity`.
    specificity: float | None = None
    # The positive class's share where the model will be used.
    prevalence: float | None = None
    # The columns of the sites' label files to score by, such as sex or age. A site sends only those that its own copy
    # of the study lists.
    subgroups: tuple[str, ...] = ()
    # The sites to leave out in turn: by default all, or none with masks or noise. With masks, a site lets itself be
    # left out only if its own copy of the study says so.
    held_out: tuple[str, ...] | None = None
    # Also train a model on all sites.
    final: bool = True
    # Also train each site alone, and score its model at the sites that are left out. It is off with masks or noise.
    controls: bool = True
    # Ask the sites for the sums from which a model flags unfamiliar images and sets a threshold.
    flag_unfamiliar: bool = True
    # The seeds to run.
    seeds: tuple[NonNegativeInt, ...] = Field((0,), min_length=1)
    # The fewest replies that a round may go on with. By default it needs all.
    quorum: int | None = Field(None, ge=1)
    # The seconds that a site has to answer.
    timeout: float = Field(3600, gt=0)
    # How often a site is given that time before the run stops.
    attempts: int = Field(3, ge=1)
    # Megabytes that a reply may hold, beyond four times the message that it answers.
    reply_mb: float = Field(1024, gt=0)
    # The `address:port` on which the server listens, if that differs from `server`, as behind a load balancer.
    listen: str | None = Field(None, pattern=r"^[\w.-]+:\d+$")

    @property
    def labels(self) -> list[str]:
        return sorted(set(self.classes))

    @property
    def is_on_loopback(self) -> bool:
        return self.server.rpartition(":")[0] in (LOOPBACK, "localhost")

    @property
    def chooses(self) -> bool:
        return self.experiment == AUTO

    @property
    def question(self) -> Question | None:
        return question_of(self.positive, self.sensitivity, self.specificity, self.prevalence)

    def layers(self, experiment: str) -> list[Layer]:
        return [*experiment_layers(read_params(), experiment, ""), nested(self.settings)]

    def candidates(self) -> list[Candidate]:
        """Return the one experiment, or the families to choose among. Refuse any that cannot be used over Flower."""
        if not self.chooses:
            layers = {self.experiment: self.layers(self.experiment)}
        elif _privacy(self.settings).hides:
            raise FedDGError(
                "a study with masks or noise cannot choose among families, since that compares each site's own scores: "
                "name an --experiment, such as private_siglip2 for noise or frozen_depths for masks alone"
            )
        else:
            layers = family_layers(read_params(), nested(self.settings), "")
        candidates = [(Candidate.family if self.chooses else Candidate.of)(name, own) for name, own in layers.items()]
        for candidate in candidates:
            self._check(candidate.settings)
        return candidates

    def study(self) -> Study:
        candidates, question = self.candidates(), self.question
        settings = candidates[0].settings
        if self.budget is not None and not self.chooses:
            raise FedDGError("a budget is a number of minutes for choosing: it does not go with an experiment")
        if self.positive is not None:
            lookup(dict.fromkeys(self.labels), self.positive, "class")
        if question and not self.flag_unfamiliar:
            raise FedDGError("a threshold is set from the sums that flag_unfamiliar asks for: turn that on")
        if self.subgroups and not self.folds(settings):
            raise FedDGError("subgroups are scored at the sites that are left out, and this study leaves none out")
        # A model of one site cannot be hidden in a sum.
        controls = self.controls and not settings.privacy.hides
        selection = Families(candidates, self.budget) if self.chooses else Fixed(candidates[0])
        return Study(
            self.experiment,
            selection,
            self.folds(settings),
            self.seeds,
            self.final,
            controls,
            keeps_models=True,
            question=question,
        )

    def resolved(self) -> Settings:
        """Check the whole study, and return its first candidate's settings. All candidates have the same `privacy`."""
        return self.study().selection.candidates[0].settings

    def _check(self, settings: Settings) -> None:
        if changed := settings.clients.model_dump(exclude_defaults=True, exclude={"share"}):
            raise FedDGError(f"clients.{min(changed)} cannot be set over Flower, where each site is one client")
        if settings.split.kind != "random":
            raise FedDGError("split.kind must be random over Flower")
        for site in self.held_out or ():
            lookup(dict.fromkeys(self.sites), site, "site")
        if settings.privacy.private and self.held_out:
            raise FedDGError(
                "a held-out site's scores would leave it without noise: privacy.epsilon needs held_out: []"
            )
        if settings.privacy.masking and len(self.sites) - bool(self.held_out) < 2:
            raise FedDGError("privacy.masking needs two sites in a sum: add a site, or set held_out: [] in the study")

    def folds(self, settings: Settings) -> list[str]:
        """Return the sites to leave out in turn: by default all, or none where the sums would give hidden ones away."""
        default = [] if settings.privacy.hides else sorted(self.sites)
        return default if self.held_out is None else list(dict.fromkeys(self.held_out))

    def sums(self, settings: Settings) -> Sums:
        folds = self.folds(settings)
        sources = len(set(self.sites)) - 1 if folds else len(set(self.sites))
        # A family is tried with one more site left out.
        sources -= self.chooses
        sampled = max(1, round(settings.clients.share * sources))
        fits = len(folds) + 1 if self.final else len(folds)
        return Sums(fewest_sites=min(sampled, self.quorum or sampled), leaves_out=self.chooses or fits > 1)

    def terms(self) -> Terms:
        """Return all that must be equal at the server and at every site."""
        first, *later = candidates = self.candidates()
        code = [code_hash(each.settings) for candidate in candidates for each in candidate.forms]
        return {
            "the class list": [*self.labels],
            "the list of sites": [*sorted(self.sites)],
            "whether the study chooses among families": self.chooses,
            **dotted(first.settings.model_dump(mode="json"), "the setting "),
            **{f"the hash of the settings of {each.name}": each.settings.hash() for each in later},
            "the settings that the default's rules decide": [",".join(sorted(each.open)) for each in candidates],
            "whether uneven classes may change select_by": first.may_balance,
            "the hash of feddg's code": digest(code)[:16],
            **{
                f"the hash of {name}": weights_digest(name)
                for each in candidates
                for name in each.settings.frozen_models
            },
        }


def default_experiment(settings: Layer) -> str:
    """Return `auto`, or under masks alone its first family, since hidden sites cannot choose."""
    privacy = _privacy(settings)
    return read_params().families[0] if privacy.masking and not privacy.private else AUTO


def _privacy(settings: Layer) -> PrivacyOptions:
    return validated(PrivacyOptions, nested(settings).get("privacy", {}), "privacy")


def read_agreement(folder: Path) -> Agreement:
    return validated(Agreement, read_yaml(folder / STUDY))
