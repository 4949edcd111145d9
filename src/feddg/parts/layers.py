"""Faster forms of the frozen networks' layers. Each gives its original's result, to within rounding."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from segment_anything.modeling.image_encoder import Attention, get_rel_pos
from torch import Tensor, nn
from torch.nn import functional

from feddg.device import Device, favours_mkl

# Up to here, laying the weights out for each product takes a good part of its time.
_FEW_ROWS = 512


def freeze(network: nn.Module, device: Device) -> None:
    """Ready a network for inference under `device.autocast`, casting its weights once and not on every pass."""
    network.eval().requires_grad_(False).to(device.where)
    for layer in network.modules():
        if isinstance(layer, Attention):
            layer.forward = partial(sam_attention, layer)
        elif device.precision == "bf16" and isinstance(layer, nn.Linear | nn.Conv2d):
            layer.bfloat16()
        elif device.where.type == "cpu" and type(layer) is nn.Linear:
            plain = partial(linear, weight=layer.weight, bias=layer.bias)
            packs = favours_mkl() and layer.weight.dtype == torch.float32
            layer.forward = packed_linear(layer.weight, layer.bias) if packs else plain  # type: ignore[method-assign,assignment]


def packed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """MKL's product, on a copy of the weights that is laid out once for each count of rows."""
    packed = cache(partial(torch.ops.mkl._mkl_reorder_linear_weight, weight))

    def forward(features: Tensor) -> Tensor:
        if (rows := features.shape[:-1].numel()) > _FEW_ROWS:
            return linear(features, weight, bias)
        return torch.ops.mkl._mkl_linear(features, packed(rows), weight, bias, rows)

    return forward


def linear(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As a convolution, oneDNN does it: on AMD processors at up to twice the rate of MKL's matrix product."""
    row = features.reshape(1, 1, -1, features.shape[-1]).permute(0, 3, 1, 2)
    # The stride skips nothing of one row. Without it, torch on one thread would go back to MKL.
    product = functional.conv2d(row, weight[..., None, None], bias, stride=(2, 1))
    return product.permute(0, 2, 3, 1).reshape(*features.shape[:-1], -1)


def sam_attention(layer: Any, features: Tensor) -> Tensor:
    """On [B, H, W, C], fused and a head at a time. SAM's own makes four copies of all heads' scores, 0.8 GB each."""
    _, height, width, _ = features.shape
    by_row, by_column = get_rel_pos(height, height, layer.rel_pos_h), get_rel_pos(width, width, layer.rel_pos_w)
    heads = []
    for head in layer.qkv(features).unflatten(3, (3, layer.num_heads, -1)).unbind(4):
        queries = head[:, :, :, 0]
        rows = torch.einsum("bhwc,hkc->bhwk", queries, by_row).contiguous()
        columns = torch.einsum("bhwc,wkc->bhwk", queries, by_column).contiguous()
        bias = (rows[..., None] + columns[..., None, :]).view(len(features), 1, height * width, -1)
        query, key, value = head.flatten(1, 2)[:, None].unbind(3)
        heads.append(functional.scaled_dot_product_attention(query, key, value, bias))
    return layer.proj(torch.cat(heads, dim=3).view_as(features))
