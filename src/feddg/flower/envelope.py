"""The types of what the server adds to each message, and of a site's answer to its greeting."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeInt

from feddg.data.images.bit_depth import Scale
from feddg.data.shapes import Shapes
from feddg.flower.overview.profile import Profile
from feddg.methods.message import Strict
from feddg.privacy.disclosure import Sums
from feddg.study.default.rules import Decided

# Keys of a message's metadata: the server's envelope, and why a site will not or cannot answer.
ENVELOPE, REFUSED = "envelope", "refused"

# What must be equal at the server and at every site, each under a name that a message can give.
Terms = dict[str, JsonValue]
_Count = Annotated[int, Field(ge=0, le=10_000_000)]


class Greet(Strict):
    kind: Literal["greet"] = "greet"
    sums: Sums


class Model(Strict):
    """Which model is meant."""

    seed: NonNegativeInt
    # True for a control, which one site trains alone.
    alone: bool
    # True where uneven classes at the sources make all classes count alike.
    balanced: bool
    # Its place among the families that the study chooses from.
    family: NonNegativeInt = 0
    # What the default's rules gave it.
    decided: Decided = Decided()


class Score(Strict):
    """Asks a site that was left out to score the model on all its images."""

    kind: Literal["score"] = "score"
    fit: Model
    # Whether to add what the intervals need.
    sampling: bool


class Cut(Strict):
    """A threshold: the number of the class to find, and the first bin of its scores that counts as positive."""

    positive: NonNegativeInt
    start: NonNegativeInt


class BySubgroup(Strict):
    """Asks a site that was left out for the model's scores in each subgroup."""

    kind: Literal["subgroups"] = "subgroups"
    fit: Model
    cut: Cut | None


class Exchange(Strict):
    """Asks a site for one exchange of the round loop, or for the sums that flag unfamiliar images."""

    kind: Literal["exchange", "familiarity"]
    fit: Model
    run: str
    # The number of the saved state to start from, or None if the exchange keeps no state.
    state: NonNegativeInt | None
    # States below this number are no longer needed.
    committed: NonNegativeInt


class Evaluate(Strict):
    """Asks a site to score the finished model that comes with the message. It is no part of the study."""

    kind: Literal["evaluate"] = "evaluate"
    cut: Cut | None


class Keep(Strict):
    """Hands a site the study's final model."""

    kind: Literal["keep"] = "keep"


Task = Greet | Score | BySubgroup | Exchange | Evaluate | Keep


class Envelope(Strict):
    site: str
    terms: Terms
    # The hash of its images that the site gave in its greeting.
    data: str | None
    task: Task = Field(discriminator="kind")


class Offer(Strict):
    """What a site has for one family of models."""

    parts_width: Annotated[int, Field(ge=0, le=100_000)]
    # Why it will not train this family.
    declines: Annotated[str, Field(max_length=1000)] = ""
    # A site may keep its counts to itself: training images by class, and the images that it validates and is scored on.
    classes: list[_Count] = []
    validation: _Count | None = None
    scored: _Count = 0


class Greeting(Offer):
    """It is also the offer for the first family, which a site cannot decline."""

    # A hash of the site's images.
    data: str
    later_families: list[Offer] = []
    has_gpu: bool = False
    # Whether it will be scored by subgroup.
    has_subgroups: bool = False
    # Whether the other sites may get a model whose card and statistics tell of this one.
    sites_may_read: bool = False
    hardware: dict[str, str | int]
    # What one of its groups is, such as a patient or a lesion. None if it has no groups.
    group_unit: Annotated[str, Field(pattern="^[a-z]{1,20}$")] | None = None
    # How its detectors' values become black and white, which the models must repeat.
    scales: list[Scale] = []
    # A site may keep the rest to itself.
    images: _Count = 0
    shapes: Shapes = Shapes()
    skipped: _Count = 0
    warnings: _Count = 0
    # Whether it holds back a class that has too few images.
    withholds: bool = False
    profile: Profile | None = None

    @property
    def offers(self) -> list[Offer]:
        return [self, *self.later_families]
