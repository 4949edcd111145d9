"""Three SAM masks for each point of a grid."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from feddg.data.images import to_square
from feddg.device import Device
from feddg.parts.decoder import MaskDecoder
from feddg.parts.layers import freeze
from feddg.parts.masks import Masks, prompt_points
from feddg.parts.options import IMAGE_SIZE, PartsOptions
from feddg.weights.sam import load_sam


class Segmenter:
    def __init__(self, options: PartsOptions, device: Device) -> None:
        self.exact = options.variant == "exact"
        self.size = 1024 if self.exact else IMAGE_SIZE
        self.device = device
        self.sam = load_sam(options.sam, self.size).to(device.where)
        freeze(self.sam.image_encoder, device)
        points = torch.tensor(prompt_points(options.prompts, self.size), dtype=torch.float32, device=device.where)
        foreground = torch.ones(len(points), 1, device=device.where)
        self.prompts, dense = self.sam.prompt_encoder((points[:, None], foreground), boxes=None, masks=None)
        self.no_mask = dense[:1]
        self.decoder = MaskDecoder(self.sam.mask_decoder, self.sam.prompt_encoder.get_dense_pe())
        self.resize = resize_matrix(self.size).to(device.where)
        # At 1024 px a batch of prompts overflows a processor's cache, and is slower than one at a time.
        self.prompts_at_once = 1 if self.exact and device.where.type == "cpu" else 64

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> Masks:
        """From uint8 [224, 224, 3]. `fast` keeps the decoder's own 56 px, as it only pools coarser patches."""
        image = torch.tensor(to_square(Image.fromarray(pixels), self.size), device=self.device.where)
        with self.device.autocast():
            embedding = self.sam.image_encoder(self.sam.preprocess(image.permute(2, 0, 1)[None]))
        embedding, masks = embedding.float() + self.no_mask, []
        # The decoder stays in fp32: in bf16 its masks lose a fifth of their overlap with the true ones.
        for prompts in self.prompts.split(self.prompts_at_once):
            logits = self.decoder(embedding, prompts)
            if self.exact:
                logits = self.resize @ logits @ self.resize.T
            masks.append(logits > self.sam.mask_threshold)
        return Masks.from_prompts(torch.cat(masks).cpu().numpy())


def resize_matrix(size: int) -> Tensor:
    """SAM enlarges its logits to the input's `size`, and shrinks them to the image's. This does both to one side."""
    enlarged = functional.interpolate(torch.eye(size // 4)[None], size, mode="linear")
    return functional.interpolate(enlarged, IMAGE_SIZE, mode="linear")[0].T
