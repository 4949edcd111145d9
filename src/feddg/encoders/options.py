"""Which frozen encoders an experiment reads, and what is kept of each image."""

from typing import Any

from pydantic import Field, field_validator

from feddg.errors import FedDGError
from feddg.options import Options

IMAGE_SIZE = 224
SIGLIP2 = "google/siglip2-base-patch16-224"


class EncoderOptions(Options):
    # Names of timm or on the hub. The features of several are joined.
    models: tuple[str, ...] = Field((SIGLIP2,), min_length=1)
    # Further views of each image, in other colours, sharpness and scale. Each costs a pass.
    views: int = Field(0, ge=0, le=64)
    # Also keep the tokens that enter this many last blocks, for a backbone that trains those blocks.
    last_blocks: int = Field(0, ge=0)

    @field_validator("models", mode="before")
    @classmethod
    def _one_is_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @property
    def weights(self) -> list[str]:
        """The models as the hub names them."""
        return [name if "/" in name else _hub_name(name) for name in self.models]

    def notes(self) -> list[str]:
        return [
            f"encoder {' + '.join(self.models)}: its pretraining may include PACS and other public images, "
            "so its numbers do not compare with the papers' ResNet-18 rows"
        ]


def _hub_name(name: str) -> str:
    import timm

    known = timm.list_pretrained(name if "." in name else f"{name}.*")
    if not known:
        raise FedDGError(f"unknown encoder {name!r}: use a pretrained model of timm, or owner/model on the hub")
    return f"timm/{name if name in known else f'{name}.{timm.get_pretrained_cfg(name).tag}'}"  # type: ignore[union-attr]
