"""The default's model: a linear head on a frozen encoder and a fine-tuned network, whose logits are mixed."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from feddg.compute.device import full_precision
from feddg.data.batches import Batch
from feddg.models.base import BlockBackbone, backbone_type
from feddg.models.probe import OnEncoder, ProbeOptions
from feddg.models.resnet18 import levelled
from feddg.pretrained.encoder import resized
from feddg.pretrained.options import IMAGE_SIZE, EncoderOptions

_NETWORKS = {"small": "resnet18_short", "large": "timm:convnext_tiny.fb_in22k", "tiny": "tiny_cnn"}


class EnsembleOptions(ProbeOptions):
    # The network that trains: `small` is ResNet-18 without its last stage, `large` is ConvNeXt-T, and `tiny` is
    # `tiny_cnn`, for quick trials.
    network: Literal["small", "large", "tiny"] = "small"
    # The side of the network's input, in pixels. The encoder always sees 224.
    size: int = Field(64, ge=16, le=IMAGE_SIZE)
    # The network's weight in the mean of the two members' logits. Training does not depend on it.
    share: float = Field(0.5, ge=0, le=1)

    @property
    def backbone(self) -> str:
        return _NETWORKS[self.network]


class Ensemble(OnEncoder, BlockBackbone):
    """In training it is the network alone, so that the members err independently. `probe` is the encoder's head."""

    description = "an ensemble of a frozen encoder and a network"
    options_type = EnsembleOptions
    image_size = IMAGE_SIZE
    traits = ()
    encoder_head = "probe"
    probe: nn.Linear

    def __init__(
        self, options: Any, classes: int, *, parts_width: int, encoder: EncoderOptions, pretrained: bool = True
    ) -> None:
        super().__init__(options, encoder)
        kind = backbone_type(options.backbone)
        network: Any = kind(kind.options_type(), classes, pretrained=pretrained)
        self.head, self.widths = network.head, network.widths
        del network.head
        self.network: Any = network
        self.add_encoder_head(parts_width, classes)
        # What the component `survey` finds. A bundle keeps it, for inference and for adapting.
        self.colour_is_cue = nn.Buffer(torch.tensor(False))
        self.may_turn, self.may_mirror = nn.Buffer(torch.tensor(False)), nn.Buffer(torch.tensor(False))

    @classmethod
    def weights(cls, options: Any) -> list[str]:
        kind = backbone_type(options.backbone)
        return kind.weights(kind.options_type())

    def shrunk(self, images: Tensor) -> Tensor:
        """Return the images at the network's size."""
        return images if images.shape[-1] == self.options.size else resized(images, self.options.size, "bilinear")

    def entry(self, batch: Batch) -> Tensor:
        images = self.shrunk(batch.images)
        return torch.where(self.colour_is_cue, images, levelled(images))

    def block(self, number: int, features: Tensor) -> Tensor:
        self.network.restyle = self.restyle
        return self.network.block(number, features)

    def network_features(self, batch: Batch) -> Tensor:
        """Return the network's pooled features, [B, C]."""
        return self.network.pool(self.run_blocks(self.entry(batch)))

    def forward_features(self, batch: Batch) -> Tensor:
        """Return the network's last map in training, and otherwise the encoder's features and then the network's."""
        if self.training:
            return self.run_blocks(self.entry(batch))
        return torch.cat([self.cached_features(batch)[:, 0], self.network_features(batch)], dim=1)

    def pool(self, features: Tensor) -> Tensor:
        """Pool the network's map. Of joined features return the encoder's, which no training or adapting changes."""
        return self.network.pool(features) if features.ndim > 2 else features[:, : self.probe.in_features]

    def forward_head(self, features: Tensor) -> Tensor:
        if features.ndim > 2:
            return self.classify(self.pool(features))
        frozen, trained = features.split([self.probe.in_features, self.feature_width], dim=1)
        with full_precision(features):
            return torch.lerp(self.probe(frozen), self.head(trained), self.options.share)
