"""What a record must hold for a report to be rendered from it. Other keys pass unchecked."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from feddg.stored import Stored

Percent = Annotated[float, Field(ge=0, le=100)]


class _Optimizer(Stored):
    name: str
    lr: float


class _Clients(Stored):
    per_domain: int
    mixing: float
    label_skew: float | None
    share: float
    pooled: bool


class _Split(Stored):
    kind: str
    validation: float
    score: str


class _Settings(Stored):
    backbone: str
    aggregator: str
    components: list[str]
    options: dict[str, dict[str, Any]]
    image_size: int
    local_epochs: int
    local_steps: int | None
    batch_size: int
    freeze_batch_norm: bool
    optimizer: _Optimizer
    clients: _Clients
    split: _Split


class _Point(Stored):
    round: int
    phase: str
    loss: float = 0
    source_val: Percent = 0
    source_loss: float = 0
    held_out: Percent = 0


class _Scores(Stored):
    accuracy: Percent
    confusion: list[list[NonNegativeInt]]


class _Bytes(Stored):
    up: PositiveInt
    down: PositiveInt


class _Hardware(Stored):
    device: str
    precision: str


class _Summary(Stored):
    confusion: list[list[NonNegativeInt]]
    histograms: list[Annotated[list[NonNegativeInt], Field(min_length=4, max_length=4)]]
    calibration: list[float]
    loss: float


class _Tried(Stored):
    experiment: str
    score: Percent | None
    loss: float | None = None


class _Skipped(Stored):
    experiment: str
    why: str


class _Choice(Stored):
    rule: str
    budget_minutes: float
    chosen: str
    tried: list[_Tried]
    skipped: list[_Skipped] = []


class _Adapted(Stored):
    before: dict[str, Any]
    unlabelled: dict[str, Any] | None = None
    labelled: dict[str, Any] | None = None
    per_class: PositiveInt
    draws: NonNegativeInt


class _Privacy(Stored):
    epsilon: float
    delta: float
    unit: str


class StoredRecord(Stored):
    experiment: str
    dataset: str
    held_out: str
    seed: int
    setting: str
    method_version: str
    data: str
    settings: _Settings
    classes: list[str]
    sources: list[str]
    curve: list[_Point]
    selected_round: PositiveInt
    selected: _Scores
    last: _Scores
    summary: _Summary | None = None
    choice: _Choice | None = None
    adapted: _Adapted | None = None
    privacy: _Privacy | None = None
    n_test: int
    source_val: Percent
    oracle_accuracy: Percent | None
    bytes: _Bytes
    parameters: dict[str, int]
    hardware: _Hardware
    caveat: str
    notes: list[str]
    skipped: list[str]
    warnings: list[str] = []
    commit: str
    finished: str

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.selected_round > len(self.curve):
            raise ValueError("its curve ends before its selected_round")
        if {len(self.selected.confusion), *map(len, self.selected.confusion)} != {len(self.classes)}:
            raise ValueError("its confusion matrix does not fit its classes")
        return self
