"""An example of a step that takes two gradients: sharpness-aware minimisation at each client."""

from collections.abc import Callable

import torch
from torch import Tensor

from feddg import Batch, Client, Method, Options


class SAMOptions(Options):
    rho: float = 0.05


class FedSAM(Method):
    options_type = SAMOptions
    options: SAMOptions

    def take_gradient(self, client: Client, batch: Batch, backward: Callable[[Batch], Tensor]) -> Tensor:
        loss = backward(batch)
        gradients = {weight: weight.grad for weight in client.model.parameters() if weight.grad is not None}
        scale = self.options.rho / (torch.nn.utils.get_total_norm(gradients.values()) + 1e-12)
        client.model.zero_grad()
        for weight, gradient in gradients.items():
            weight.data += scale * gradient
        backward(batch)
        for weight, gradient in gradients.items():
            weight.data -= scale * gradient
        return loss


METHOD = FedSAM
