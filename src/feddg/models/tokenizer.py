"""CCNet's convolutional tokenizer."""

from torch import Tensor, nn
from torch.nn.functional import pixel_unshuffle

from feddg.models.base import normalised


class Tokenizer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((3, 8, 2), (8, 8, 1), (8, 16, 1)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.MaxPool2d(3, 2, 1))

    def forward(self, images: Tensor) -> Tensor:
        """From [B, 3, 224, 224] in [0, 1] to [B, 196, 256]: each 4x4 block of 16 channels is one token."""
        return pixel_unshuffle(self.layers(normalised(images)), 4).flatten(2).mT
