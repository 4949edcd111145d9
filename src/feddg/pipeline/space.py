"""What a search may change in one experiment, and the settings at each point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feddg.config import Settings, resolve
from feddg.errors import FedDGError
from feddg.options import Options, validated
from feddg.params import Layer, nested
from feddg.pipeline.samplers import Values
from feddg.ranges import Range, Searchable
from feddg.reporting.comparable import dotted

# All trials must be scored on the same images by the same rule, and share one pixel store.
_FIXED = ("split", "select_by", "image_size", "keep_aspect", "backbone", "aggregator", "components", "precision")


class _GivenRange(Options):
    low: float
    high: float
    log: bool = False


def parse_ranges(given: Mapping[str, Any]) -> dict[str, Searchable]:
    """From `key: [a, b]` and `key: {low: a, high: b, log: true}`."""
    ranges: dict[str, Searchable] = {}
    for key, value in given.items():
        if key.partition(".")[0] in _FIXED:
            raise FedDGError(f"{key} cannot be searched: run a search for each of its values")
        if not (value and isinstance(value, list | dict)):
            raise FedDGError(f"the range of {key} is a list of values, or {{low: 0.001, high: 0.1, log: true}}")
        ranges[key] = value if isinstance(value, list) else Range(**dict(validated(_GivenRange, value, key)))
    return ranges


@dataclass(frozen=True)
class Space:
    layers: Sequence[Layer]
    # The user's settings, which are not searched, and the user's ranges.
    changes: Layer
    given: Mapping[str, Searchable]

    def settings(self, values: Values) -> Settings:
        return (
            resolve([*self.layers, self.changes, nested(values)]) if values else resolve([*self.layers, self.changes])
        )

    @cached_property
    def ranges(self) -> dict[str, Searchable]:
        """The learning rate within a decade of its own, what its methods declare, and the user's that apply."""
        own, pinned = self.settings({}), dotted(self.changes)
        declared: dict[str, Searchable] = {
            f"options.{name}.{option}": among
            for name, kind in own.method_types.items()
            for option, among in kind.ranges.items()
        }
        if own.method_types[own.aggregator].trains:
            declared["optimizer.lr"] = Range(own.optimizer.lr / 10, own.optimizer.lr * 10, log=True)
        known = dotted(own.model_dump())
        if unknown := declared.keys() - known.keys():
            raise FedDGError(f"a method declares a range for {min(unknown)}, which is none of its options")
        ranges = {key: among for key, among in declared.items() if key not in pinned}
        ranges |= {key: among for key, among in self.given.items() if key in known}
        for key, among in ranges.items():
            for value in (among.low, among.high) if isinstance(among, Range) else among:
                self.settings({key: value})
        return dict(sorted(ranges.items()))

    @property
    def start(self) -> Values:
        known = dotted(self.settings({}).model_dump(mode="json"))
        return {key: known[key] for key in self.ranges}

    def describe(self) -> dict[str, Any]:
        return {key: vars(among) if isinstance(among, Range) else list(among) for key, among in self.ranges.items()}
