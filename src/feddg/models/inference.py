"""Runs a model over examples, without training it."""

import torch
from torch import Tensor

from feddg.data.examples import Examples
from feddg.device import Device
from feddg.models.base import Backbone


@torch.no_grad()
def predict_logits(model: Backbone, examples: Examples, device: Device) -> Tensor:
    """float32 [N, classes], on the processor."""
    model.eval()
    with device.autocast():
        return torch.cat([model(batch) for batch in examples.in_order(device.where)]).cpu()
