"""A client's optimiser, its rate in each round, and its state between rounds."""

import math
from collections.abc import Mapping

import torch
from lion_pytorch import Lion
from torch import Tensor, nn

from feddg.federation.options import OptimizerOptions


def learning_rate(options: OptimizerOptions, done: int, rounds: int) -> float:
    """After `done` of a phase's `rounds`."""
    if options.schedule == "cosine":
        return options.final_lr + (options.lr - options.final_lr) * (1 + math.cos(math.pi * done / rounds)) / 2
    return options.lr / 10 if options.schedule == "step" and done >= options.drop_after * rounds else options.lr


def restore_optimizer(
    model: nn.Module, options: OptimizerOptions, rate: float, state: Mapping[str, Tensor]
) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer
    if options.name == "lion":
        optimizer = Lion(model.parameters(), rate, options.betas, options.weight_decay)
    else:
        optimizer = torch.optim.SGD(
            model.parameters(), rate, options.momentum, weight_decay=options.weight_decay, fused=True
        )
    for name, parameter in model.named_parameters():
        # A fused step needs a buffer for every parameter, laid out as that parameter is. Zeros start both alike.
        buffer = torch.zeros_like(parameter)
        optimizer.state[parameter][_buffer_name(optimizer)] = buffer.copy_(state[name]) if name in state else buffer
    return optimizer


def optimizer_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {name: optimizer.state[parameter][_buffer_name(optimizer)] for name, parameter in model.named_parameters()}


def _buffer_name(optimizer: torch.optim.Optimizer) -> str:
    return "exp_avg" if isinstance(optimizer, Lion) else "momentum_buffer"
