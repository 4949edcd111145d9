"""FedPartWhole's CNN baseline: MobileNetV1 from timm, fully fine-tuned, with a head of the task's own classes."""

from typing import Any

from torch import Tensor, nn

from feddg.data.examples import Batch
from feddg.models.base import Backbone, normalised
from feddg.options import Options

MOBILENET = "timm/mobilenetv1_100.ra4_e3600_r224_in1k"


class MobileNetOptions(Options):
    # Any timm CNN, or microsoft/resnet-18, may stand in.
    network: str = MOBILENET


class MobileNet(Backbone):
    options_type = MobileNetOptions

    def __init__(self, options: Any, classes: int, *, parts_width: int = 0, pretrained: bool = True) -> None:
        from feddg.weights.networks import create_network

        super().__init__(options, classes)
        self.body = create_network(options.network, pretrained=pretrained)
        self.head = nn.Linear(self.body.num_features, classes)

    @classmethod
    def weights(cls, options: Any) -> list[str]:
        return [options.network]

    @classmethod
    def notes(cls, options: Any) -> list[str]:
        return [] if options.network == MOBILENET else [f"{options.network} stands in for MobileNetV1"]

    @classmethod
    def timm_model(cls, options: Any) -> str | None:
        return MOBILENET.removeprefix("timm/") if options.network == MOBILENET else None

    def forward_features(self, batch: Batch) -> Tensor:
        config = self.body.pretrained_cfg
        return self.body.forward_features(normalised(batch.images, tuple(config["mean"]), tuple(config["std"])))

    def forward_head(self, features: Tensor) -> Tensor:
        return self.head(features.mean(dim=(2, 3)))


BACKBONE = MobileNet
