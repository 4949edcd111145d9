"""Scales values of more than 8 bits to 8, where Pillow would clip them at 255."""

import numpy as np

# Those that detectors have. With every depth allowed, more images of one detector would get different scales.
DEPTHS = (8, 10, 12, 14, 16)


def is_sixteen_bit(values: np.ndarray) -> bool:
    return values.dtype.kind == "u" and values.itemsize == 2


def bits_used(values: np.ndarray) -> int:
    """The least of `DEPTHS` that holds these unsigned 16-bit values."""
    brightest = int(values.max())
    return next(bits for bits in DEPTHS if brightest < 2**bits)


def to_eight_bits(values: np.ndarray, bits: int = 16) -> np.ndarray:
    """Unsigned 16-bit values have white at 2^bits - 1. Others have no fixed white, so they fill the range."""
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(scaled.min()), float(scaled.max())
    if is_sixteen_bit(values):
        low, high = 0, 2**bits - 1
    elif values.dtype.kind == "f" and low >= 0 and high <= 1:
        low, high = 0, 1
    # In place, because one copy of a large image is a gigabyte.
    scaled -= low
    scaled *= 255
    scaled /= (high - low) or 1
    return np.rint(scaled, out=scaled).astype(np.uint8)
