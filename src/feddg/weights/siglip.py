"""SigLIP's image tower as a timm model, so that prediction needs neither transformers nor the text tower."""

import re
from typing import Any

import timm
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from feddg.errors import FedDGError
from feddg.weights.hub import load_strictly, weights_file

SIGLIP = ("google/siglip2-base-patch16-224", "google/siglip-base-patch16-224")
_TOWER = "vision_model."
_RENAMES = [
    (r"^embeddings\.position_embedding\.weight", "pos_embed"),
    (r"^embeddings\.patch_embedding", "patch_embed.proj"),
    (r"^encoder\.layers", "blocks"),
    (r"layer_norm", "norm"),
    (r"self_attn\.out_proj", "attn.proj"),
    (r"self_attn", "attn"),
    (r"^post_layernorm", "norm"),
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.out_proj", "attn_pool.proj"),
    (r"^head\.layernorm", "attn_pool.norm"),
    (r"^head", "attn_pool"),
]


def siglip_network(name: str, *, pretrained: bool = True) -> Any:
    with torch.device("meta" if pretrained else torch.get_default_device()):
        network = timm.create_model("vit_base_patch16_siglip_224", num_classes=0, act_layer="gelu_tanh")
    if pretrained:
        try:
            tensors = _image_tensors(name)
        except (SafetensorError, KeyError) as error:
            raise FedDGError(f"{weights_file(name)} does not hold the weights of {name}") from error
        load_strictly(network, tensors, name, assign=True)
    return network


def _image_tensors(name: str) -> dict[str, Tensor]:
    with safe_open(weights_file(name), "pt") as file:
        keys = file.keys()
        tensors = {key.removeprefix(_TOWER): file.get_tensor(key) for key in keys if key.startswith(_TOWER)}
    for pattern, replacement in _RENAMES:
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    for key in [key for key in tensors if ".q_proj." in key]:
        projections = [tensors.pop(key.replace("q_proj", f"{role}_proj")) for role in "qkv"]
        tensors[key.replace("q_proj", "qkv")] = torch.cat(projections)
    for field in ("weight", "bias"):
        joined = tensors.pop(f"attn_pool.attention.in_proj_{field}")
        tensors[f"attn_pool.q.{field}"], tensors[f"attn_pool.kv.{field}"] = joined.tensor_split([len(joined) // 3])
    return tensors | {"pos_embed": tensors["pos_embed"][None]}
