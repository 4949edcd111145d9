"""The one image decoder, for training, the parts cache and prediction."""

import io
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from feddg.errors import FedDGError

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif"}
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF")
MAX_PIXELS = 250_000_000


class UnreadableImage(FedDGError):
    def __init__(self, path: Path | str, cause: str) -> None:
        super().__init__(f"cannot read the image {path}: {cause}")
        self.cause = cause


def decode(path: Path, *, allow_truncated: bool = False) -> Image.Image:
    """The image as a person sees it: upright, sRGB, 8 bits, with transparency over white."""
    # Pillow has both switches as globals only.
    before = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
    ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = allow_truncated, None
    try:
        if path.stat().st_size == 0:
            raise UnreadableImage(path, "the file is empty")
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(path, f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except UnidentifiedImageError as error:
        raise UnreadableImage(path, f"it is damaged, or none of {', '.join(FORMATS)}") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error)) from error
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = before


def to_square(image: Image.Image, size: int) -> np.ndarray:
    """uint8 [size, size, 3], squashed as both papers do."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        # Viewers show an image whose profile is broken as if it had none.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale, where Pillow would clip at 255. Signed and float data have no fixed white, so they fill the range."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if image.mode.startswith("I;16"):
        low, high = 0, 65535
    elif image.mode == "F" and low >= 0 and high <= 1:
        low, high = 0, 1
    return Image.fromarray(np.rint((values - low) * 255 / ((high - low) or 1)).astype(np.uint8))
