"""What is computed once per image, and with which frozen models."""

from typing import Any, Literal

from pydantic import Field, model_validator

from feddg.options import Options

IMAGE_SIZE = 224
GRID = 14
LEVELS = 3
WIDTH = 256

_VARIANTS: dict[str, dict[str, Any]] = {
    "exact": {"sam": "vit_h", "prompts": GRID, "encoder": "timm/maxvit_rmlp_pico_rw_256.sw_in1k"},
    "fast": {"sam": "vit_b", "prompts": 7, "encoder": "facebook/dinov2-small"},
}


class PartsOptions(Options):
    # `exact` is the paper's recipe. `fast` runs SAM at 224 px and pools one encoder pass under each mask.
    variant: Literal["exact", "fast"]
    sam: Literal["vit_b", "vit_l", "vit_h"]
    prompts: int = Field(ge=1, le=GRID)
    encoder: str
    # What gets a vector: each SAM mask, each grid cell, or the whole image.
    regions: Literal["sam", "cells", "image"] = "sam"
    level_order: Literal["area", "sam"] = "area"

    @model_validator(mode="before")
    @classmethod
    def _fill_from_variant(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        variant = given.get("variant", "exact")
        return {"variant": variant, **_VARIANTS.get(str(variant), _VARIANTS["exact"]), **given}

    def notes(self) -> list[str]:
        """What a reader of a number must know about how its parts differ from the paper's."""
        paper = _VARIANTS["exact"]
        notes = []
        if self.regions == "sam" and self.variant == "fast":
            notes.append(
                f"fast parts, an approximation (SAM {self.sam} at 224 px, {self.prompts}x{self.prompts} prompts)"
            )
        elif self.regions == "sam" and self.sam != paper["sam"]:
            notes.append(f"SAM {self.sam} stands in for {paper['sam']}")
        if self.regions == "image":
            notes.append(f"frozen encoder {self.encoder}")
        elif self.encoder != paper["encoder"]:
            notes.append(f"encoder {self.encoder} stands in for the paper's MaxViT-pico")
        if "dinov2" in self.encoder:
            notes.append("DINOv2's pretraining data is far larger than ImageNet and may overlap the benchmark")
        return notes
