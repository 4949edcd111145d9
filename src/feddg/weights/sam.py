"""Loads Hugging Face's SAM weights into the `segment-anything` package."""

from typing import Any

import torch
from segment_anything import sam_model_registry
from torch import nn
from torch.nn import functional

from feddg.weights.hub import SAM_WEIGHTS, load_strictly, read_weights

_RENAMES = [
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    *[(rf"neck\.{old}", f"neck.{new}") for new, old in enumerate(["conv1", "layer_norm1", "conv2", "layer_norm2"])],
    *[
        (rf"mask_embed\.{old}", f"mask_downscaling.{new}")
        for old, new in {"conv1": 0, "layer_norm1": 1, "conv2": 3, "layer_norm2": 4, "conv3": 6}.items()
    ],
    *[(f"upscale_{old}", f"output_upscaling.{new}") for old, new in {"conv1": 0, "layer_norm": 1, "conv2": 3}.items()],
    (r"\.layer_norm", ".norm"),
    (r"\.point_embed\.", ".point_embeddings."),
    (r".*shared.*\.positional_embedding", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
    (r"(iou_prediction_head|mlps\.\d)\.layers\.0", r"\1.layers.1"),
    (r"\.proj_in\.", ".layers.0."),
    (r"\.proj_out\.", ".layers.2."),
]


def load_sam(model: str, size: int = 1024) -> Any:
    """SAM for inputs of `size` pixels. It was trained at 1024; other sizes resize its position embeddings."""
    tensors = read_weights(SAM_WEIGHTS[model], _RENAMES)
    # Every weight is replaced, so skip their initialisation. The package's normalisation is not in the file.
    with torch.device("meta"):
        sam = sam_model_registry[model]()
    load_strictly(sam, tensors, SAM_WEIGHTS[model], assign=True)
    sam.pixel_mean = torch.tensor([123.675, 116.28, 103.53]).view(3, 1, 1)
    sam.pixel_std = torch.tensor([58.395, 57.12, 57.375]).view(3, 1, 1)
    if size != sam.image_encoder.img_size:
        grid = (size // 16, size // 16)
        positions = sam.image_encoder.pos_embed.permute(0, 3, 1, 2)
        positions = functional.interpolate(positions, grid, mode="bicubic", antialias=True)
        sam.image_encoder.pos_embed = nn.Parameter(positions.permute(0, 2, 3, 1).contiguous())
        sam.image_encoder.img_size = size
        sam.prompt_encoder.input_image_size = (size, size)
        sam.prompt_encoder.image_embedding_size = grid
    return sam.eval().requires_grad_(False)
