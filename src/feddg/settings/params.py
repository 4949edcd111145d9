"""Reads `params.yaml`, and lays its settings over one another."""

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import ConfigDict, Field, NonNegativeInt

from feddg.core.schema import Options, validated
from feddg.data.listing.columns import Columns
from feddg.errors import FedDGError, suggestion

Layer = dict[str, Any]

# The experiment that tries the `families`.
AUTO = "auto"
_NOT_SETTINGS = ("recipe", "extends", "benchmarks", "datasets")
# The data set `demo` has five classes in each of four domains.
DRAWN_GROUPS = 20


class Filters(Options):
    """Each that is not empty takes the place of the profile's own list."""

    # Run only these data sets.
    datasets: tuple[str, ...] = ()
    # Run only these experiments, given as names or as patterns such as `*_ccnet`.
    experiments: tuple[str, ...] = ()
    # Leave out only these domains.
    held_out: tuple[str, ...] = ()
    # Run only these seeds.
    seeds: tuple[NonNegativeInt, ...] = ()


class Profile(Options):
    # The data sets that it runs.
    datasets: tuple[str, ...]
    # The seeds that it runs.
    seeds: tuple[NonNegativeInt, ...]
    # The experiments that it runs, as names or as patterns such as `*_ccnet`.
    experiments: tuple[str, ...] = ("*",)
    # Also run each experiment that you have added to the file.
    and_added: bool = False
    # Experiments that it skips, as names or patterns.
    leave_out: tuple[str, ...] = ()
    # For a data set, the domains to leave out, in place of every domain in turn.
    held_out: dict[str, tuple[str, ...]] = {}
    # Experiments that ignore `held_out`, and leave out every domain in turn.
    every_domain: tuple[str, ...] = ()
    # The size of the data set `demo`, in steps of 20. Each class of a domain needs one image to train on, and one to
    # validate.
    drawn_images: int = Field(200, ge=2 * DRAWN_GROUPS, le=100 * DRAWN_GROUPS, multiple_of=DRAWN_GROUPS)
    # A caveat that is shown beside every number. A profile with a note ranks no methods.
    note: str = ""
    # Changes to the settings of each recipe, under the recipe's name.
    recipes: dict[str, Layer] = {}


class OwnData(Columns):
    # The folder, archive or label file.
    path: str
    # Leave out images that cannot be read.
    skip_unreadable: bool = False


class Table(Options):
    # The table's title.
    title: str
    # The data set to show. By default the table has each one that has runs.
    dataset: str = ""
    # A list of experiments, or a mapping from labels to experiments. `csa@eta=0.3` or `csa@<hash>` names a variant.
    rows: tuple[str, ...] | dict[str, str]
    # Add the best round on the held-out domain.
    oracle: bool = False
    # Add the parameter counts.
    parameters: bool = False
    # The experiment of a row to test the others against. The table then gives standard errors, ranks and costs.
    baseline: str = ""
    # A paper's table under whose rows these stand: `mcsad_1` to `mcsad_7`, or `fedpartwhole_1` to `fedpartwhole_3`.
    paper: str = ""
    # In LaTeX, leave what stands between two $ in the title and the labels as it is.
    maths: bool = False

    @property
    def labelled(self) -> dict[str, str]:
        return self.rows if isinstance(self.rows, dict) else {experiment: experiment for experiment in self.rows}


class Params(Options):
    """The contents of params.yaml. Any other key at its top is a setting for a profile's experiments."""

    model_config = ConfigDict(extra="allow")

    # The profile that the pipeline runs.
    profile: str
    # A slice to run. Each list that is not empty takes the place of the profile's own.
    only: Filters = Filters()
    # By name, a choice of data sets, experiments, seeds and sizes for the whole pipeline.
    profiles: dict[str, Profile]
    # By name, your own data sets for the pipeline.
    datasets: dict[str, OwnData] = {}
    # By name, settings that experiments share. A recipe may also have `extends` (another recipe), `datasets` (changes
    # by data set) and `benchmarks` (the built-in data sets that it runs on).
    recipes: dict[str, Layer]
    # By name, a `recipe` and any settings of the experiment's own. It may also have `datasets` and `benchmarks`.
    experiments: dict[str, Layer]
    # The experiments that `feddg run` tries, in order. It takes an ensemble among them, or else the best.
    families: tuple[str, ...] = ()
    # By name, tables of your own. `tables.yaml` in an output folder has the same form.
    tables: dict[str, Table] = {}

    @property
    def overrides(self) -> Layer:
        """Return the settings at the top of the file. An empty one stands there only for `dvc exp run -S` to find."""
        return nested({key: value for key, value in dotted(self.model_extra or {}).items() if value is not None})

    def sliced(self, profile: str | None = None, **only: Sequence[Any] | None) -> "Params":
        """Return a copy with another profile, and with the filters given in place of its own."""
        filters = self.only.model_dump() | {key: values for key, values in only.items() if values}
        return self.model_copy(update={"profile": profile or self.profile, "only": validated(Filters, filters)})

    def layers(self, experiment: str, dataset: str, profile: str | None) -> list[Layer]:
        """Return the layers from weakest to strongest: recipes, the profile, the experiment, and the overrides.

        The overrides go with a profile, since one that `dvc exp run -S` has left behind is not meant for `feddg run`.
        """
        names = self.recipe_chain(experiment)
        layers = [part for name in names for part in _for_dataset(self.recipes[name], dataset)]
        if profile is not None:
            layers += [lookup(self.profiles, profile, "profile").recipes.get(name, {}) for name in names]
        layers.append(merged(_for_dataset(self.experiments[experiment], dataset)))
        # Only the last layer's image_size must suit the backbone, and an override is for those that it suits.
        return [*layers, self.overrides, {}] if profile is not None and self.overrides else layers

    def recipe_chain(self, experiment: str) -> list[str]:
        """Return the experiment's recipe, after those that it extends."""
        if (name := lookup(self.experiments, experiment, "experiment").get("recipe")) is None:
            raise FedDGError(f"the experiment {experiment} names no recipe; known: {', '.join(self.recipes)}")
        chain: list[str] = []
        while name is not None:
            if name in chain:
                raise FedDGError(f"the recipe {name} extends itself")
            chain.insert(0, name)
            name = lookup(self.recipes, name, "recipe").get("extends")
        return chain

    def benchmarks(self, experiment: str) -> list[str] | None:
        """Return the benchmarks that its paper ran it on, or None for all."""
        entries = [*(self.recipes[name] for name in self.recipe_chain(experiment)), self.experiments[experiment]]
        return merged(entries).get("benchmarks")


def read_params(path: Path | None = None) -> Params:
    """Read a params.yaml, or without a path the presets that come with the package."""
    if path is None:
        packaged = Path(__file__).parents[1] / "params.yaml"
        path = packaged if packaged.exists() else Path(__file__).parents[3] / "params.yaml"
    params = validated(Params, read_yaml(path))
    if AUTO in params.experiments:
        raise FedDGError(f"{path} has an experiment {AUTO}, which is the default command's own name: rename it")
    return params


def read_yaml(path: Path) -> Any:
    try:
        return copy.deepcopy(_parsed(path.read_bytes()))
    except yaml.YAMLError as error:
        raise FedDGError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


@lru_cache(maxsize=8)
def _parsed(content: bytes) -> Any:
    """Parse YAML once, since the presets take longer to parse than a small round takes to train."""
    return yaml.safe_load(content)


def lookup(entries: Mapping[str, Any], name: Any, kind: str) -> Any:
    if str(name) not in entries:
        raise FedDGError(f"unknown {kind} {name!r}{suggestion(str(name), entries)}")
    return entries[str(name)]


def merged(layers: Sequence[Layer]) -> Layer:
    """Groups merge key by key. Anything else, a list too, is replaced whole."""

    def merge(lower: Any, upper: Any) -> Any:
        if not (isinstance(lower, dict) and isinstance(upper, dict)):
            return copy.deepcopy(upper)
        return lower | {key: merge(lower.get(key), value) for key, value in upper.items()}

    return reduce(merge, layers, {})


def nested(settings: Mapping[str, Any]) -> Layer:
    """Turn `{"optimizer.lr": 0.1}` into `{"optimizer": {"lr": 0.1}}`."""
    layers = []
    for key, value in settings.items():
        # A plugin's import path has dots of its own, before its colon.
        if key.startswith("options.") and ":" in key:
            module, _, rest = key.removeprefix("options.").partition(":")
            member, *inner = rest.split(".")
            path = ["options", f"{module}:{member}", *inner]
        else:
            path = key.split(".")
        layers.append(reduce(lambda inner, name: {name: inner}, reversed(path), value))
    return merged(layers)


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `key=value` pairs, whose values are YAML."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        try:
            settings[key.strip()] = yaml.safe_load(value)
        except yaml.YAMLError:
            equals = ""
        if not equals:
            raise FedDGError(f"cannot read the setting {assignment!r}: write key=value, as in optimizer.lr=0.01")
    return settings


def _for_dataset(layer: Layer, dataset: str) -> list[Layer]:
    entries = layer.get("datasets", {})
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise FedDGError(f"in a recipe or an experiment, `datasets` maps data sets to settings, not {entries!r}")
    return [{key: value for key, value in layer.items() if key not in _NOT_SETTINGS}, entries.get(dataset, {})]


def dotted(values: Layer, prefix: str = "") -> Layer:
    """Return `{"optimizer": {"lr": 0.1}}` as `{"optimizer.lr": 0.1}`."""
    flat: Layer = {}
    for key, value in values.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
