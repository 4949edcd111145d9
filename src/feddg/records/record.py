"""The record of one run, from which every table is rendered. docs/reference/formats.md describes each key."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import JsonValue, NonNegativeInt, PositiveInt, model_validator

from feddg.core.files import digest
from feddg.core.text import file_safe, plural
from feddg.data.images.bit_depth import Scale
from feddg.federation.point import Point
from feddg.methods import METHODS
from feddg.metrics.scored import Counts, Metrics, Outcome, Part, Percent, Scored
from feddg.metrics.summary import Metric
from feddg.metrics.thresholds import Target
from feddg.models import BACKBONES

FORMAT = 3


def revisions(names: Iterable[str]) -> dict[str, int]:
    """Return the version of each of these built-in methods and backbones that is past its first."""
    entries = METHODS.entries | BACKBONES.entries
    return {name: entries[name].version for name in names if name in entries and entries[name].version > 1}


class _Optimizer(Part):
    name: str
    lr: float


class _Clients(Part):
    per_domain: int
    mixing: float
    label_skew: float | None
    share: float
    pooled: bool
    alone: bool


class _Split(Part):
    kind: str
    validation: float
    score: str


class RecordedSettings(Part):
    """A run's settings. Only those that a report reads are named, since a record may come from any release."""

    rounds: int
    local_epochs: int
    local_steps: int | None
    batch_size: int
    drop_last: bool
    freeze_batch_norm: bool
    select_by: Metric
    optimizer: _Optimizer
    clients: _Clients
    backbone: str
    aggregator: str
    components: list[str]
    options: dict[str, dict[str, JsonValue]]
    image_size: int
    split: _Split


class Traffic(Part):
    up: NonNegativeInt
    down: NonNegativeInt


class Hardware(Part):
    device: str
    precision: str


class Guarantee(Part):
    epsilon: float
    delta: float
    unit: str


class Tried(Part):
    experiment: str
    score: float
    loss: float | None = None


class Skipped(Part):
    experiment: str
    why: str


class Decision(Part):
    """A setting that the sources' images decided, in words."""

    what: str
    value: str
    why: str


class Choice(Part):
    """How the sources chose a family of models."""

    rule: str
    budget_minutes: float
    chosen: str
    tried: list[Tried]
    skipped: list[Skipped] = []
    decided: list[Decision] = []


class Trial(Part):
    values: dict[str, JsonValue]
    # None if it diverged.
    score: float | None
    loss: float | None = None


class Search(Part):
    """How the sources chose the values of some settings."""

    sampler: str
    rule: str
    seed: int
    ranges: dict[str, JsonValue] = {}
    chosen: NonNegativeInt
    trials: list[Trial]

    @model_validator(mode="after")
    def _has_chosen(self) -> Self:
        if self.chosen >= len(self.trials):
            raise ValueError("its trials end before the chosen one")
        return self


class Question(Part):
    """What a study wants to know: how well one class is found, at a threshold that is set for one of two rates."""

    positive: str
    # The rate to reach, as a share. Exactly one is given.
    sensitivity: float | None = None
    specificity: float | None = None
    # The share of images that have the class where the model will be used, if the user has stated it.
    prevalence: float | None = None
    # That of the model of all sites, if there is one.
    threshold: float | None = None
    # How many images set that threshold.
    set_on: int | None = None

    @property
    def target(self) -> Target:
        return (
            Target("sensitivity", self.sensitivity)
            if self.sensitivity
            else Target("specificity", self.specificity or 0)
        )


class DataFacts(Part):
    """What a run says of its data. None of it tells of a single image."""

    dataset: str
    # A hash of the images, their sites and their labels.
    data: str
    classes: list[str]
    decoding: int = 1
    scales: list[Scale] | None = None
    group_unit: str = "group"
    # An entry for each image that was unreadable, or cut short.
    skipped: list[str]
    truncated: list[str] = []
    warnings: list[str] = []

    @property
    def group_units(self) -> str:
        """Return the plural of what one group is, such as `patients`."""
        return plural(self.group_unit)


class Facts(DataFacts):
    """How one model was trained."""

    experiment: str
    # A profile's note, such as that its setting is reduced.
    caveat: str
    seed: int
    # Runs may be averaged if they share `setting`, `method_version` and `data`.
    setting: str
    # The hash of the settings as they were given, if the sources' class counts then changed them.
    given_setting: str | None = None
    method_version: str
    # The version of each built-in method or backbone that is past its first.
    revisions: dict[str, int] = {}
    settings: RecordedSettings
    notes: list[str]
    sources: list[str]
    source_classes: list[NonNegativeInt] | None = None
    clients: PositiveInt = 1
    curve: list[Point]
    selected_round: PositiveInt
    source_val: Percent
    oracle_accuracy: Percent | None
    bytes: Traffic
    parameters: dict[str, int]
    parts_width: int = 0
    pretrained: dict[str, str] = {}
    privacy: Guarantee | None = None
    choice: Choice | None = None
    search: Search | None = None
    question: Question | None = None
    hardware: Hardware
    versions: dict[str, str] = {}
    commit: str
    finished: str

    @property
    def selected_point(self) -> Point:
        return self.curve[self.selected_round - 1]

    @property
    def decisions(self) -> list[Decision]:
        """Return what the rules decided before the fit, and then what its first round found."""
        found: Any = self.curve[0].chosen.get("survey", [])
        return [*(self.choice.decided if self.choice else []), *map(Decision.model_validate, found)]

    @property
    def retired(self) -> list[str]:
        """Return the methods of this run that have since been corrected, so that they now give other numbers."""
        names = (self.settings.backbone, self.settings.aggregator, *self.settings.components)
        return [name for name, version in revisions(names).items() if self.revisions.get(name, 1) < version]

    @property
    def variant(self) -> str:
        """Return a hash that runs share if they have one setting, one version of the method and the same data."""
        return digest(self.setting, self.method_version, self.data)[:8]


class Controls(Part):
    """Other models' scores on the same images: each source site's own, and that of the sources pooled."""

    alone: dict[str, Scored] = {}
    pooled: Scored | None = None
    # The methods that the controls train without, since those need several clients.
    without: list[str] = []


class Mistake(Part):
    row: NonNegativeInt
    label: NonNegativeInt
    predicted: NonNegativeInt
    confidence: float


class Adapted(Part):
    """The scores before and after adapting the model to the site."""

    before: Metrics
    unlabelled: Metrics | None = None
    labelled: Metrics | None = None
    per_class: PositiveInt
    draws: NonNegativeInt


class Subgroup(Scored):
    """The scores on the images that share one value of a column, such as a sex."""

    # As in `SiteScores`.
    at_threshold: Counts | None = None


def as_subgroups(scores: Mapping[str, Mapping[str, Scored]]) -> dict[str, dict[str, Subgroup]]:
    return {column: {value: Subgroup(**dict(each)) for value, each in own.items()} for column, own in scores.items()}


class SiteScores(Scored):
    """A model's scores at a site that it did not train on."""

    held_out: str
    n_test: int
    # Of the last round's weights, where `selected` is of those that source validation chose.
    last: Outcome
    worst_errors: list[Mistake] = []
    copies_left_out: NonNegativeInt = 0
    # More than 1 where each source trained alone. The metrics are then means, and the counts sums.
    models: PositiveInt = 1
    controls: Controls | None = None
    adapted: Adapted | None = None
    # For a question: the threshold from this model's own validation scores, and what it gave here. The rows are the
    # other images and those of the class, and the columns those under the threshold and those from it on.
    threshold: float | None = None
    at_threshold: Counts | None = None
    # By column, and then by value.
    subgroups: dict[str, dict[str, Subgroup]] = {}


class _Versioned(Part):
    format: int


class Record(SiteScores, Facts, _Versioned):
    """How one model was trained, and how it scored at the one site that was left out."""

    @property
    def name(self) -> str:
        """Return the name of its files."""
        names = [*map(file_safe, (self.experiment, self.dataset, self.held_out)), f"seed{self.seed}", self.variant]
        # `auto` gives one setting two precisions, and neither's run may overwrite the other's.
        return "-".join([*names, "bf16"] if self.format > 1 and self.hardware.precision == "bf16" else names)

    def as_dict(self) -> dict[str, Any]:
        """Return the keys of its file."""
        return self.model_dump(mode="json", exclude_unset=True)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.selected_round > len(self.curve):
            raise ValueError("its curve ends before its selected_round")
        count, controls = len(self.classes), self.controls or Controls()
        for scored in filter(None, (self, controls.pooled, *controls.alone.values())):
            scored.check_classes(count)
        named = [number for error in self.worst_errors for number in (error.label, error.predicted)]
        if max(named, default=0) >= count or (self.source_classes and len(self.source_classes) != count):
            raise ValueError("its worst_errors or source_classes do not fit its classes")
        return self
