"""A tower made ready for inference. It gives the plain tower's result, to within rounding."""

import torch
from timm.layers import Attention, AttentionPoolLatent, Mlp
from timm.layers.activations import GELUTanh
from torch import Tensor, nn

from feddg.device import Device


class PackedLinear(nn.Module):
    """oneDNN's product, on weights that are laid out once, with the activation in the same pass."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, gelu: str | None = None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.to(dtype))
        self.shift = None if layer.bias is None else layer.bias.detach().to(dtype)
        self.activation: tuple[str, list[float], str] = ("gelu", [], gelu) if gelu else ("none", [], "")

    def forward(self, features: Tensor) -> Tensor:
        features = features.to(self.packed.dtype).contiguous()
        return torch.ops.mkldnn._linear_pointwise(features, self.packed, self.shift, *self.activation)


def fuse(tower: nn.Module, device: Device) -> None:
    """For use under `device.autocast`."""
    tower.to(device.where)
    if device.where.type != "cpu" or not torch.backends.mkldnn.is_available():
        return
    dtype = torch.bfloat16 if device.precision == "bf16" else torch.float32
    for parent in list(tower.modules()):
        if type(parent) is Mlp and isinstance(parent.act, nn.GELU | GELUTanh) and type(parent.fc1) is nn.Linear:
            parent.fc1 = PackedLinear(parent.fc1, dtype, getattr(parent.act, "approximate", "tanh"))  # type: ignore[assignment]
            parent.act = nn.Identity()
        # Other modules may read a layer's weight, and not call the layer.
        if type(parent) in (Mlp, Attention, AttentionPoolLatent):
            for name, layer in parent.named_children():
                if type(layer) is nn.Linear:
                    setattr(parent, name, PackedLinear(layer, dtype))
