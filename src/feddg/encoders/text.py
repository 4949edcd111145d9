"""A head from words: each class's name or description, through the encoder's text tower."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from feddg.encoders.store import Store, code_of
from feddg.files import digest
from feddg.weights.hub import TEXT_TOWER, parameter_names
from feddg.weights.transformers_hub import from_hub

# Fixed beforehand. None names a style, such as a photo or a sketch, that a held-out domain might have.
TEMPLATES = ("{}.", "this is {}.", "an image of {}.", "a picture of {}.")
_PROMPTS_AT_ONCE = 32


def has_text_tower(model: str) -> bool:
    return any(name.startswith(TEXT_TOWER) for name in parameter_names(model))


def text_head(model: str, descriptions: Sequence[str]) -> Tensor:
    """[classes, D]. Its product with an image's feature gives the model's own logits, up to a constant."""
    store = Store("text", model, code_of("encoders.text.embed"))
    if new := [text for text in dict.fromkeys(descriptions) if digest(text) not in store]:
        store.add({digest(text): {"values": row} for text, row in zip(new, embed(model, new), strict=True)})
    return torch.from_numpy(np.stack([store[digest(text)]["values"] for text in descriptions]))


@torch.no_grad()
def embed(model: str, descriptions: Sequence[str]) -> np.ndarray:
    tokenizer, network = from_hub("AutoTokenizer", model), from_hub("AutoModel", model)
    prompts = [template.format(text).lower() for text in descriptions for template in TEMPLATES]
    # SigLIP pools its last position, so it needs the padding that it was trained with.
    length = network.config.text_config.max_position_embeddings
    tokens = tokenizer(prompts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    vectors = [network.get_text_features(some).pooler_output for some in tokens["input_ids"].split(_PROMPTS_AT_ONCE)]
    means = normalize(torch.cat(vectors), dim=1).unflatten(0, (-1, len(TEMPLATES))).mean(dim=1)
    return (network.logit_scale.exp() * normalize(means, dim=1)).numpy()
