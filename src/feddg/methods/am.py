"""Amplitude mixing within a client's batch, as in FedDG-GA (Zhang et al., 2023)."""

import torch
from pydantic import Field
from torch import Tensor

from feddg.data.examples import Batch
from feddg.device import upload
from feddg.methods.base import Client, Method
from feddg.options import Options
from feddg.ranges import Range


class AMOptions(Options):
    probability: float = Field(0.5, ge=0, le=1)


def mix_amplitudes(images: Tensor, partners: Tensor, keep: Tensor) -> Tensor:
    """Each image keeps its phase, and the share `keep` [B] of its amplitude. The rest is its partner's."""
    spectrum = torch.fft.rfft2(images)
    amplitude = spectrum.abs()
    mixed = torch.lerp(amplitude[partners], amplitude, keep.view(-1, 1, 1, 1))
    return torch.fft.irfft2(torch.polar(mixed, spectrum.angle()), images.shape[2:])


class AM(Method):
    options_type = AMOptions
    ranges = {"probability": Range(0.1, 1)}
    reads_pixels = True

    def transform(self, client: Client, batch: Batch) -> Batch:
        random, images = client.random("am"), batch.images
        if random.random() >= self.options.probability:
            return batch
        partners = upload(random.permutation(len(images)), images.device)
        keep = upload(random.random(len(images)), images.device, images.dtype)
        return batch.with_images(mix_amplitudes(images, partners, keep))


METHOD = AM
