"""A copy of a network whose weights trail the original's."""

import copy

import torch
from torch import Tensor, nn


class Follower(nn.Module):
    steps: Tensor

    def __init__(self, leader: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(leader).requires_grad_(False)
        self.register_buffer("steps", torch.tensor(0))

    @torch.no_grad()
    def follow(self, leader: nn.Module, momentum: float) -> None:
        """The plain mean of all weights so far, until the momentum gives a new one more than its share."""
        self.steps += 1
        share = max(1 - momentum, 1 / int(self.steps))
        for own, led in zip(self.network.parameters(), leader.parameters(), strict=True):
            own.lerp_(led, share)
