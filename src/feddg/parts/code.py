"""Hashes of the code that computes masks and embeddings, for the cache's keys."""

from functools import cache

from feddg.meaning import definition_meaning

# The keys hold what these decide: the weights' hashes, the precision and the options' values.
_KEYED_BY_VALUE = ("feddg.weights.hub", "feddg.device", "feddg.errors", "feddg.parts.options.PartsOptions")

# What `masks_code` gives for code whose masks are those of version 1, to within rounding. Update it after an edit that
# keeps them so, and after no other.
VERSION_1_MASKS_CODE = "9832cfad0b4f6da6"


@cache
def masks_code() -> str:
    return definition_meaning("feddg.parts.segment.Segmenter", _KEYED_BY_VALUE)[:16]


@cache
def embeddings_code() -> str:
    return definition_meaning("feddg.parts.embed.Embedder", _KEYED_BY_VALUE)[:16]
