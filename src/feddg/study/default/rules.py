"""The default's written rules: from sums that the sources send, and from the budget, to a fit's settings."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from feddg.data.shapes import Shapes
from feddg.methods.message import Strict
from feddg.records.record import Decision
from feddg.settings.params import Layer, dotted, merged, nested
from feddg.settings.resolve import Settings

# Raise it when a rule changes, so that tables keep the runs apart.
VERSION = 1
# The sides at which an ensemble's network may train.
SIZES = (64, 80, 96, 128, 160, 224)
# The settings that the rules may decide, by their fields in `Decided`.
KEYS = {
    "keep_aspect": "keep_aspect",
    "views": "encoder.views",
    "network": "options.ensemble.network",
    "size": "options.ensemble.size",
    "rounds": "rounds",
    "share": "options.ensemble.share",
}
# How far a gap in log-odds between the members moves their shares, with many sites to show it.
_TRUST = 2.0


class Decided(Strict):
    """What the rules gave one fit. A site takes these values from the server, and no other setting."""

    keep_aspect: bool | None = None
    views: Literal[0, 1] | None = None
    network: Literal["small", "large"] | None = None
    size: Literal[64, 80, 96, 128, 160, 224] | None = None
    rounds: PositiveInt | None = None
    share: Annotated[float, Field(ge=0, le=1)] | None = None

    @classmethod
    def in_settings(cls, settings: Settings, fields: Collection[str]) -> "Decided":
        values = dotted(settings.model_dump(mode="json"))
        return cls(**{field: values[KEYS[field]] for field in fields})

    def layer(self, fields: Collection[str]) -> Layer:
        """Return the settings for those of `fields` that have a value."""
        return nested({KEYS[field]: value for field, value in self if field in fields and value is not None})


def open_fields(settings: Settings, layers: Sequence[Layer]) -> frozenset[str]:
    """Return the fields of `Decided` that apply to these settings, and that their layers leave open.

    A recipe's rounds are the most, and those of the last layer, which is the user's, are fixed.
    """
    fields = {"keep_aspect"}
    if settings.encoder and settings.backbone_type.reads_encoder and not settings.encoder.last_blocks:
        fields.add("views")
    if settings.is_ensemble:
        fields |= {"network", "size", "rounds", "share"}
    given = dotted(merged(layers)).keys() - {"rounds"} | layers[-1].keys()
    return frozenset(field for field in fields if KEYS[field] not in given)


@dataclass(frozen=True)
class Rules:
    """What the budget allows every fit, and the network's share in this one."""

    views: Literal[0, 1] = 0
    has_gpu: bool = False
    largest: int = SIZES[0]
    rounds: int = 1
    share: float = 0.5
    why_share: str = "no source site could be left out to compare the members"

    def decide(self, shapes: Shapes) -> Decided:
        size = min(self.largest, next(size for size in SIZES if size >= min(shapes.side, SIZES[-1])))
        network = "large" if self.has_gpu else "small"
        trained = {"network": network, "size": size, "rounds": self.rounds, "share": self.share}
        return Decided.model_validate({"keep_aspect": shapes.vary, "views": self.views, **trained})

    def explain(self, shapes: Shapes, fields: Collection[str]) -> list[Decision]:
        """Return what `decide` gives for `fields`, with each reason."""
        decided = self.decide(shapes)
        sides = f"the images' side is {shapes.side:.0f} px{' or more' if shapes.side >= SIZES[-1] else ''} on average"
        aspects = f"the images' aspects differ by a typical factor of {shapes.aspect_factor:.2f} within a site"
        if not shapes.images:
            sides = aspects = "no source site tells its images' shapes"
        all_decisions = {
            "keep_aspect": ("Aspect", "padded" if decided.keep_aspect else "squashed to a square", aspects),
            "views": (
                "Shifted views for the frozen member",
                "one" if self.views else "none",
                "the images are few" if self.views else "the images are too many for one to help, or for the budget",
            ),
            "network": (
                "Network",
                "ConvNeXt-T" if self.has_gpu else "ResNet-18 without its last stage",
                "every site has a GPU" if self.has_gpu else "it trains on a processor",
            ),
            "size": ("Network's input", f"{decided.size} px", f"{sides}, and the budget allows {self.largest} px"),
            "rounds": ("Network's rounds", str(self.rounds), "the recipe and the budget allow so many"),
            "share": ("Network's weight", f"{self.share:.0%}", self.why_share),
        }
        return [
            Decision(what=what, value=value, why=why)
            for field, (what, value, why) in all_decisions.items()
            if field in fields
        ]


def network_share(frozen: float, network: float, sites: int) -> float:
    """Return the network's weight, in steps of 0.05, from the members' percentages at so many left-out sites.

    Its log-odds are a multiple of the gap between theirs. The fewer the sites, the nearer it stays to a half.
    """

    def log_odds(percent: float) -> float:
        return math.log((percent + 1) / (101 - percent))

    gap = _TRUST * sites / (sites + 2) * (log_odds(network) - log_odds(frozen))
    return round(20 / (1 + math.exp(-gap))) / 20
