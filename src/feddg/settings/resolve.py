"""One run's settings: resolved from their layers, validated, and refused if they cannot work together."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import Field

from feddg.compute.device import Precision
from feddg.core.files import digest
from feddg.core.plugins import is_path, options_key
from feddg.core.schema import Options, validated
from feddg.data.split import SplitOptions
from feddg.errors import FedDGError
from feddg.federation.options import Training
from feddg.methods.base import Method, method_type, overrides
from feddg.models import BACKBONES
from feddg.models.base import TIMM, TRAITS, Backbone, backbone_type
from feddg.pretrained.options import EncoderOptions, FrozenOptions, PartsOptions
from feddg.privacy.claims import check_privacy, privacy_notes
from feddg.settings.params import Layer, merged


class Settings(Training):
    # The network: a name from `feddg list backbones`, or a file of your own.
    backbone: str = "resnet18"
    # The method by which the server combines the clients' replies.
    aggregator: str = "fedavg"
    # The methods that change local training.
    components: tuple[str, ...] = ()
    # The options of each backbone, aggregator or component, under its name.
    options: dict[str, dict[str, Any]] = {}
    # The side of the square that an image becomes, in pixels. A timm model defaults to its own size. CCNet,
    # Agglomerator and frozen encoders always use 224.
    image_size: int = Field(224, ge=0, le=2048)
    # Pad an image to a square with black, in place of squashing it. The bundle then does the same.
    keep_aspect: bool = False
    # `fp32` or `bf16`. `auto` takes bf16 only where the hardware has it. Losses and statistics stay in fp32.
    precision: Precision = "auto"
    # These settings divide each source domain into images to train on and images to validate on.
    split: SplitOptions = SplitOptions()
    # These settings say how CCNet's parts, and the features of the backbone `frozen`, are computed.
    parts: PartsOptions | None = None
    # These settings name the frozen encoders behind the backbones `probe` and `lora`, and the component `teacher`.
    encoder: EncoderOptions | None = None
    # Also score the held-out domain after every round. Those scores are reported, and select nothing.
    oracle: bool = False
    # Which of the runs that leave a domain out keep their model: `none`, `first_seed` or `every_seed`. `auto` means
    # `first_seed` in `feddg run`, and `none` in the pipeline.
    keep_models: Literal["auto", "none", "first_seed", "every_seed"] = "auto"

    def keeps_model(self, *, first_seed: bool, by_default: bool) -> bool:
        chosen = {"auto": "first_seed" if by_default else "none"}.get(self.keep_models, self.keep_models)
        return chosen == "every_seed" or (chosen == "first_seed" and first_seed)

    @property
    def is_balanced(self) -> bool:
        """Return whether each class counts the same in training, as it does in the metric that selects."""
        return self.select_by in ("balanced_accuracy", "macro_f1")

    @property
    def takes_steps(self) -> bool:
        """Return whether it trains by gradient steps, and not in closed form."""
        return method_type(self.aggregator).trains

    @property
    def is_ensemble(self) -> bool:
        return self.backbone == "ensemble"

    @property
    def trained_size(self) -> int:
        """Return the side of the images that the network trains on."""
        return self.backbone_options.size if self.is_ensemble else self.image_size

    @property
    def frozen(self) -> FrozenOptions | None:
        """Return what makes `batch.parts` in training, if anything does."""
        return self.encoder or self.parts

    @property
    def predicts_from_frozen(self) -> bool:
        """Return whether the backbone itself reads `batch.parts`, which otherwise serve a method in training alone."""
        return bool(self.backbone_type.regions) or self.backbone_type.reads_encoder

    @property
    def frozen_models(self) -> list[str]:
        """Return the names of the pretrained models that make `batch.parts`."""
        return self.frozen.weights if self.frozen else []

    @property
    def backbone_key(self) -> str:
        """Return the key of the backbone's options. All of timm's models share theirs."""
        return TIMM if self.backbone.startswith(f"{TIMM}:") else self.backbone

    @property
    def backbone_type(self) -> type[Backbone]:
        return backbone_type(self.backbone)

    @property
    def backbone_options(self) -> Any:
        return self._options(self.backbone_key, self.backbone_type.options_type)

    @property
    def method_types(self) -> dict[str, type[Method]]:
        """Return the aggregator, then each component after those that it requires."""
        found: dict[str, type[Method]] = {}

        def add(name: str) -> None:
            kind = method_type(name)
            for required in kind.requires:
                add(required)
            found.setdefault(name, kind)

        for name in (self.aggregator, *self.components):
            add(name)
        # The counts that it uses would be outside a private run's guarantee.
        if self.is_balanced and found[self.aggregator].trains and not self.privacy.private:
            add("balanced")
        return found

    @property
    def plugin_types(self) -> dict[str, type[Backbone] | type[Method]]:
        return {self.backbone_key: self.backbone_type, **self.method_types}

    def make_methods(self) -> list[Method]:
        return [kind(self._options(name, kind.options_type)) for name, kind in self.method_types.items()]

    def make_model(self, classes: int, parts_width: int, *, pretrained: bool = True) -> Backbone:
        kind = self.backbone_type
        own: dict[str, Any] = {"encoder": self.encoder} if kind.reads_encoder else {}
        model = kind(self.backbone_options, classes, parts_width=parts_width, pretrained=pretrained, **own)
        for method in self.make_methods():
            method.adapt(model, classes)
        return model.to(memory_format=torch.channels_last)

    def plugin_options(self, *, exclude_defaults: bool = False) -> dict[str, dict[str, Any]]:
        options = {name: self._options(name, kind.options_type) for name, kind in self.plugin_types.items()}
        dumped = {
            name: each.model_dump(mode="json", exclude_defaults=exclude_defaults) for name, each in options.items()
        }
        return {options_key(name): values for name, values in dumped.items() if values}

    def hash(self) -> str:
        """Return a hash that is equal for settings that give the same result."""
        values = self.model_dump(mode="json", exclude_defaults=True, exclude={"oracle", "options", "keep_models"})
        return digest(values, self.plugin_options(exclude_defaults=True))[:12]

    def notes(self) -> list[str]:
        notes = [*self.backbone_type.notes(self.backbone_options), *(self.frozen.notes() if self.frozen else [])]
        notes += [note for method in self.make_methods() for note in method.notes()]
        return list(dict.fromkeys(notes + privacy_notes(self, self.method_types)))

    def _options(self, name: str, kind: type[Options]) -> Any:
        options: Any = validated(kind, self.options.get(options_key(name), {}), f"options.{options_key(name)}")
        follows = self.is_balanced and getattr(options, "balanced", False) is None
        return options.model_copy(update={"balanced": True}) if follows else options


def resolve(layers: Sequence[Layer]) -> Settings:
    """Merge the layers, of which the last is the strongest, and drop what this backbone and its methods do not use."""
    settings = validated(Settings, merged(layers))
    backbone = settings.backbone_type
    _check_names(settings)
    for name in settings.options:
        settings._options(name, _options_type(name, settings))
    if "image_size" not in settings.model_fields_set:
        settings = settings.model_copy(update={"image_size": backbone.usual_image_size})
    if backbone.image_size is None and settings.image_size < 16:
        raise FedDGError(f"image_size is {settings.image_size}, and must be 16 or more")
    if backbone.image_size is not None and layers[-1].get("image_size", backbone.image_size) != backbone.image_size:
        raise FedDGError(f"image_size cannot be set for the backbone {settings.backbone}, whose input is fixed")
    needs_parts = any(kind.regions for kind in settings.plugin_types.values())
    needs_encoder = any(kind.reads_encoder for kind in settings.plugin_types.values())
    settings = settings.model_copy(
        update={
            "encoder": (settings.encoder or EncoderOptions()) if needs_encoder else None,
            "image_size": settings.image_size if backbone.image_size is None else backbone.image_size,
            "parts": (settings.parts or validated(PartsOptions, {})) if needs_parts else None,
            "options": settings.plugin_options(),
            "split": settings.split.model_copy(update={"independent": True} if settings.privacy.private else {}),
        }
    )
    _check_composition(settings)
    _check_parts(settings)
    _check_encoder(settings)
    check_privacy(settings, settings.method_types)
    return settings


def _check_names(settings: Settings) -> None:
    first_with: dict[str, str] = {}
    for name in settings.plugin_types:
        if (other := first_with.setdefault(options_key(name), name)) != name:
            raise FedDGError(f"{other} and {name} would share options.{options_key(name)}: give a file another name")


def _options_type(name: str, settings: Settings) -> type[Options]:
    if is_path(name):
        raise FedDGError(f"the options of {name} go under options.{options_key(name)}")
    if own := next((kind for other, kind in settings.plugin_types.items() if options_key(other) == name), None):
        return own.options_type
    if name == TIMM:
        from feddg.models.timm_backbone import TimmOptions

        return TimmOptions
    found = BACKBONES.find(name)
    return (found if isinstance(found, type) and issubclass(found, Backbone) else method_type(name)).options_type


def _check_composition(settings: Settings) -> None:
    methods = settings.method_types
    for name, kind in methods.items():
        if kind.aggregates != (name == settings.aggregator):
            role = "an aggregator, not a component" if kind.aggregates else "a component, not an aggregator"
            raise FedDGError(f"{name} is {role}")
        if not issubclass(settings.backbone_type, kind.backbone):
            raise FedDGError(
                f"{name} needs {kind.backbone.description}, and the backbone {settings.backbone} is not one"
            )
        if trait := next((each for each in kind.backbone_traits if each not in settings.backbone_type.traits), None):
            raise FedDGError(f"{name} needs {TRAITS[trait]}, and the backbone {settings.backbone} has none")
        if kind.federated_only and settings.clients.pooled:
            raise FedDGError(f"{name} needs several clients, and clients.pooled makes one")
        if kind.pooled_only and not settings.clients.pooled:
            raise FedDGError(f"{name} needs several source domains in one batch: set clients.pooled=true")
        if kind.reads_pixels and settings.image_size == 0:
            raise FedDGError(f"{name} works on pixels, and the backbone {settings.backbone} reads none")
        if clash := next((other for other in kind.excludes if other in methods), None):
            raise FedDGError(f"{name} cannot be combined with {clash}")
    if settings.components and not methods[settings.aggregator].trains:
        raise FedDGError(f"{settings.aggregator} takes no gradient steps, so {settings.components[0]} would do nothing")
    leaders = [name for name, kind in methods.items() if overrides(kind, "forward")]
    if len(leaders) > 1:
        raise FedDGError(f"{leaders[0]} and {leaders[1]} each replace the forward pass, so they cannot be combined")


def _check_parts(settings: Settings) -> None:
    if settings.parts is None:
        return
    for name, kind in settings.plugin_types.items():
        if kind.regions and settings.parts.regions not in kind.regions:
            raise FedDGError(f"{name} needs parts.regions to be {' or '.join(kind.regions)}")
    movers = ["augment.crop, translate or flip"] if settings.augment.moves_pixels else []
    movers += [name for name, kind in settings.method_types.items() if kind.moves_pixels]
    if movers and settings.image_size:
        raise FedDGError(f"{movers[0]} would put an image out of step with its cached parts")


def _check_encoder(settings: Settings) -> None:
    # Asking for its weights' names refuses an unknown one.
    if (encoder := settings.encoder) is None or not encoder.weights:
        return
    if settings.parts:
        raise FedDGError("an experiment reads the parts cache or an encoder's features, and this one needs both")
    if bool(encoder.last_blocks) != settings.backbone_type.reads_tokens:
        wanted = "be 0" if encoder.last_blocks else "be 1 or more"
        raise FedDGError(f"encoder.last_blocks must {wanted} for the backbone {settings.backbone}")
    if encoder.last_blocks and (encoder.views or encoder.depths or len(encoder.models) > 1):
        raise FedDGError("encoder.last_blocks goes with one model, and no views or depths")
