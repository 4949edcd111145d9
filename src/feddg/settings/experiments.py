"""The layers of settings behind an experiment's name."""

from feddg.core.plugins import options_key
from feddg.errors import FedDGError
from feddg.methods.base import method_type
from feddg.settings.params import Layer, Params, merged
from feddg.settings.resolve import resolve

# Settings that say which model is meant, and so leave nothing to choose.
_MODEL_KEYS = ("backbone", "aggregator", "components", "parts")


def experiment_layers(presets: Params, name: str, dataset: str) -> list[Layer]:
    """Return the layers of an experiment. `fedavg+mine` is `fedavg` with one more component, or another aggregator."""
    experiment, *added = [name] if name in presets.experiments else name.split("+")
    layers = presets.layers(experiment, dataset, None)
    for method in added:
        components = [*merged(layers).get("components", ()), method]
        layers.append({"aggregator": method} if method_type(method).aggregates else {"components": components})
    return layers


def family_layers(presets: Params, changes: Layer, dataset: str) -> dict[str, list[Layer]]:
    """Return the layers of each family that `auto` chooses among. An `image_size` is for those that read pixels."""
    if key := next((key for key in _MODEL_KEYS if key in changes), None):
        raise FedDGError(f"the setting {key} names a model, so name its experiment too, as in --experiment fedavg")
    if not presets.families:
        raise FedDGError("this params.yaml lists no `families` to choose among: name an --experiment")
    without_size, families = {key: value for key, value in changes.items() if key != "image_size"}, {}
    for name in presets.families:
        layers = presets.layers(name, dataset, None)
        if (settings := resolve([*layers, without_size])).is_ensemble and "image_size" in changes:
            families[name] = [*layers, {"options": {"ensemble": {"size": changes["image_size"]}}}, without_size]
        else:
            families[name] = [*layers, changes if settings.image_size else without_size]
    used = [resolve(layers) for layers in families.values()]
    owners = {key for each in used for key in (each.backbone_key, *map(options_key, each.method_types))}
    if unused := sorted(changes.get("options", {}).keys() - owners):
        raise FedDGError(f"none of the default's models has options.{unused[0]}: name an --experiment that uses it")
    return families
