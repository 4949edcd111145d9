"""ImageNet weights for ResNet-18."""

from torch import Tensor

from feddg.weights.hub import read_weights

RESNET18 = "microsoft/resnet-18"

_RENAMES = [
    (r"^resnet\.embedder\.embedder\.convolution", "conv1"),
    (r"^resnet\.embedder\.embedder\.normalization", "bn1"),
    *[(rf"^resnet\.encoder\.stages\.{stage}\.layers", f"layer{stage + 1}") for stage in range(4)],
    *[(rf"\.layer\.{index}\.convolution", f".conv{index + 1}") for index in range(2)],
    *[(rf"\.layer\.{index}\.normalization", f".bn{index + 1}") for index in range(2)],
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"^classifier\.1", "fc"),
]


def resnet18_weights() -> dict[str, Tensor]:
    """Without the classifier, under the names that torchvision and timm share."""
    return {key: value for key, value in read_weights(RESNET18, _RENAMES).items() if not key.startswith("fc.")}
