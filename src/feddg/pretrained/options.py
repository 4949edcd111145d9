"""What is computed once for each image, and by which frozen models: the settings `parts` and `encoder`.

Both answer `weights`, `passes`, `uses_sam`, `stamps` and `notes`, so a caller need not know which it holds.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from feddg.core.schema import Options
from feddg.errors import FedDGError
from feddg.pretrained.hub import SAM_WEIGHTS
from feddg.pretrained.store import stamps

IMAGE_SIZE = 224
GRID = 14
LEVELS = 3
WIDTH = 256
SIGLIP2 = "google/siglip2-base-patch16-224"

_SAW_PUBLIC_IMAGES = "pretraining may include public images, so a score on a public data set can be too high"
_VARIANTS: dict[str, dict[str, Any]] = {
    "exact": {"sam": "vit_h", "prompts": GRID, "encoder": "timm/maxvit_rmlp_pico_rw_256.sw_in1k"},
    "fast": {"sam": "vit_b", "prompts": 7, "encoder": "facebook/dinov2-small"},
}


class PartsOptions(Options):
    # `exact` is FedPartWhole's recipe, and `fast` is a cheaper approximation. It sets the next three defaults, which
    # for `fast` are `vit_b`, 7 and `facebook/dinov2-small`.
    variant: Literal["exact", "fast"]
    # The size of the Segment Anything model.
    sam: Literal["vit_b", "vit_l", "vit_h"]
    # The number of prompt points along each side of an image.
    prompts: int = Field(ge=1, le=GRID)
    # The model that turns a region into a vector: `timm/<architecture>.<tag>`, `facebook/dinov2-small`, `-base` or
    # `-large`, or `microsoft/resnet-18`. The name may end in `@revision`.
    encoder: str
    # What gets a vector: each mask of `sam`, each of the grid's `cells`, or the whole `image`.
    regions: Literal["sam", "cells", "image"] = "sam"
    # The order of a prompt's three masks: by `area` from the smallest, or as `sam` gives them.
    level_order: Literal["area", "sam"] = "area"

    @model_validator(mode="before")
    @classmethod
    def _fill_from_variant(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        variant = given.get("variant", "exact")
        return {"variant": variant, **_VARIANTS.get(str(variant), _VARIANTS["exact"]), **given}

    @property
    def uses_sam(self) -> bool:
        return self.regions == "sam"

    @property
    def passes(self) -> int:
        return 1

    @property
    def weights(self) -> list[str]:
        """Return the models, as the hub names them."""
        return [self.encoder, SAM_WEIGHTS[self.sam]] if self.uses_sam else [self.encoder]

    def stamps(self) -> list[str]:
        """Return the versions of what is computed."""
        return [stamps(kind)[0] for kind in (("embeddings", "masks") if self.uses_sam else ("embeddings",))]

    def notes(self) -> list[str]:
        """Return what a reader must know about how these parts differ from the paper's."""
        paper = _VARIANTS["exact"]
        notes = []
        if self.uses_sam and self.variant == "fast":
            notes.append(
                f"fast parts, an approximation (SAM {self.sam} at 224 px, {self.prompts}x{self.prompts} prompts)"
            )
        elif self.uses_sam and self.sam != paper["sam"]:
            notes.append(f"SAM {self.sam} stands in for {paper['sam']}")
        if self.regions == "image":
            notes.append(f"frozen encoder {self.encoder}")
        elif self.encoder != paper["encoder"]:
            notes.append(f"encoder {self.encoder} stands in for the paper's MaxViT-pico")
        if "dinov2" in self.encoder:
            notes.append(f"DINOv2's {_SAW_PUBLIC_IMAGES}")
        return notes


class EncoderOptions(Options):
    # Models of timm, such as `resnet50`, or `owner/model[@revision]` on the hub. Each gives a feature of unit length,
    # and several are joined.
    models: tuple[str, ...] = Field((SIGLIP2,), min_length=1)
    # The number of further views of each image, in other colours, sharpness and scale. Each costs a pass through the
    # encoder, and they share the image's weight in the head's fit.
    views: int = Field(0, ge=0, le=64)
    # The number of last blocks that the backbone `lora` adapts. The cache then also keeps the tokens that enter them.
    last_blocks: int = Field(0, ge=0)
    # Shares of each model's depth at which the mean of its tokens joins the feature, from the same pass.
    depths: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()

    @field_validator("models", mode="before")
    @classmethod
    def _one_is_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @property
    def uses_sam(self) -> bool:
        return False

    @property
    def passes(self) -> int:
        """Return how often each model encodes an image."""
        return 1 + self.views

    @property
    def weights(self) -> list[str]:
        return [name if "/" in name else _hub_name(name) for name in self.models]

    def stamps(self) -> list[str]:
        return [stamps(kind)[0] for kind in ("features", "views", "text")]

    def notes(self) -> list[str]:
        return [f"encoder {' + '.join(self.models)}: its {_SAW_PUBLIC_IMAGES}"]


FrozenOptions = PartsOptions | EncoderOptions


def _hub_name(name: str) -> str:
    import timm

    known = timm.list_pretrained(name if "." in name else f"{name}.*")
    if not known:
        raise FedDGError(f"unknown encoder {name!r}: use a pretrained model of timm, or owner/model on the hub")
    return f"timm/{name if name in known else f'{name}.{timm.get_pretrained_cfg(name).tag}'}"  # type: ignore[union-attr]
