"""The one image decoder, for training, the parts cache and prediction."""

import hashlib
import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from feddg.data.bit_depth import bits_used, is_sixteen_bit, to_eight_bits
from feddg.data.remarks import printable
from feddg.data.signatures import special_format
from feddg.errors import FedDGError, require_extra

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF")
MAX_PIXELS = 250_000_000
# A bundle names the rule that it was trained under, so a rule never changes: add another.
DECODING = 2
_RULES = {
    1: "upright by EXIF, 8-bit sRGB, transparency over white",
    2: "upright by EXIF, 8-bit sRGB, transparency over white; 16-bit values are scaled from the least of 8, 10, 12, "
    "14 or 16 bits that holds the image's largest value, and inverted where a TIFF stores white as 0",
}
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ROWS_AT_ONCE = 256
_ALSO_TIFF = "both DICOM and TIFF, and read as TIFF, without the rescale and window"
_PAGED = "with several pages or frames, of which only the first is read"


class UnreadableImage(FedDGError):
    def __init__(self, path: Path | str, cause: str) -> None:
        super().__init__(f"cannot read the image {printable(str(path))}: {cause}")
        self.cause = cause


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    # The depth that 16-bit values were scaled from.
    bits: int | None = None
    differs_from_rule_1: bool = False
    # Each goes on from "3 images".
    caveats: tuple[str, ...] = ()


def describe_decoding(decoding: int) -> str:
    if decoding not in _RULES:
        raise FedDGError(f"there is no decoding rule {decoding!r}: a newer feddg may have it")
    return _RULES[decoding]


def decode(path: Path, *, decoding: int = DECODING, allow_truncated: bool = False) -> Image.Image:
    """The image as a person sees it: upright, sRGB, 8 bits, with transparency over white."""
    return decode_in_detail(path, decoding=decoding, allow_truncated=allow_truncated).image


def decode_in_detail(path: Path, *, decoding: int = DECODING, allow_truncated: bool = False) -> Decoded:
    describe_decoding(decoding)
    with _reading(path, allow_truncated):
        if path.stat().st_size == 0:
            raise UnreadableImage(path, "the file is empty")
        if (kind := special_format(path)) != "DICOM":
            return _from_pillow(path, decoding, _with_heic() if kind == "HEIC" else FORMATS)
        # Some DICOM files are TIFF files too, which these rules read as such.
        with suppress(Exception):
            return replace(_from_pillow(path, decoding), caveats=(_ALSO_TIFF,))
        return _from_dicom(path, decoding)


def from_memory(image: Image.Image | np.ndarray, decoding: int = DECODING) -> Image.Image:
    """As `decode` would read it from a file. An array is [H, W], [H, W, 3] or [H, W, 4]."""
    describe_decoding(decoding)
    if not isinstance(image, Image.Image | np.ndarray):
        raise FedDGError(f"an image is a path, a Pillow image or a NumPy array, and this is a {type(image).__name__}")
    opened = _from_array(image, decoding) if isinstance(image, np.ndarray) else image
    with _reading(name := getattr(image, "filename", None) or "in memory"):
        _check_size(opened.size, name)
        return _as_seen(opened, decoding).image


def to_square(image: Image.Image, size: int, keep_aspect: bool = False) -> np.ndarray:
    """uint8 [size, size, 3]: squashed as both papers do, or else whole in the middle of a black square."""
    if not keep_aspect:
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    longest = max(image.size)
    width, height = (max((side * size + longest // 2) // longest, 1) for side in image.size)
    square = Image.new(image.mode, (size, size))
    square.paste(image.resize((width, height), Image.Resampling.BILINEAR), ((size - width) // 2, (size - height) // 2))
    return np.asarray(square)


def picture_hash(image: Image.Image) -> str:
    """SHA-256 of a decoded image's size and pixels, which saving it again without loss does not change."""
    hashed = hashlib.sha256(f"{image.width}x{image.height}".encode())
    for top in range(0, image.height, _ROWS_AT_ONCE):
        hashed.update(image.crop((0, top, image.width, min(top + _ROWS_AT_ONCE, image.height))).tobytes())
    return hashed.hexdigest()


@contextmanager
def _reading(path: Path | str, allow_truncated: bool = False) -> Iterator[None]:
    """Turns any failure into one that names the image."""
    # Pillow has both switches as globals only.
    before = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
    ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = allow_truncated, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnreadableImage:
        raise
    except FedDGError as error:
        raise UnreadableImage(path, str(error)) from error
    except MemoryError as error:
        raise UnreadableImage(path, "it does not fit in memory, and needs scaling down") from error
    except UnidentifiedImageError as error:
        other, known = special_format(Path(path)), (*FORMATS, "HEIC", "DICOM")
        what = f"{other}, which is" if other else "damaged, or"
        cause = f"it is {other}, and damaged" if other in known else f"it is {what} none of {', '.join(known)}"
        raise UnreadableImage(path, cause) from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error)) from error
    except Exception as error:  # Pillow's parsers meet damaged input with errors of any type.
        raise UnreadableImage(path, f"it is damaged ({type(error).__name__}: {error})") from error
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = before


def _check_size(size: tuple[int, int], path: Path | str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise UnreadableImage(path, f"{size[0]}x{size[1]} is over the limit of {MAX_PIXELS:,} pixels")
    if 0 in size:
        raise UnreadableImage(path, "it has no pixels")


def _from_pillow(path: Path, decoding: int, formats: tuple[str, ...] = FORMATS) -> Decoded:
    with Image.open(path, formats=formats) as image:
        _check_size(image.size, path)
        deep = _dark_sixteen_bit_colour(image, path) if decoding > 1 else None
        return replace(_as_seen(image, decoding, deep), caveats=(_PAGED,) * _has_more_pages(image))


def _from_dicom(path: Path, decoding: int) -> Decoded:
    from feddg.data.dicom import open_dicom, shown

    stored = open_dicom(path)
    _check_size((stored.Columns, stored.Rows), path)
    image, caveats = shown(stored)
    return replace(_as_seen(image, decoding), caveats=tuple(caveats))


def _with_heic() -> tuple[str, ...]:
    require_extra("pillow_heif", "codecs")
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return (*FORMATS, "HEIF")


def _as_seen(image: Image.Image, decoding: int, deep: np.ndarray | None = None) -> Decoded:
    """`deep` holds the image's values where Pillow's own lack the low bytes."""
    image.load()
    orientation, profile = image.getexif().get(ExifTags.Base.Orientation, 1), image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        deep = np.asarray(image)
    # Pillow inverts such a TIFF only up to 8 bits.
    white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    decoded = Decoded(image) if deep is None else _scaled(deep, decoding, white_is_zero)
    seen = _to_srgb(decoded.image, profile)
    # Not by exif_transpose, which writes the EXIF again and fails on a tag of an unusual type.
    if orientation in _TO_UPRIGHT:
        seen = seen.transpose(_TO_UPRIGHT[orientation])
    seen.info = {}
    return replace(decoded, image=seen)


def _scaled(values: np.ndarray, decoding: int, white_is_zero: bool = False) -> Decoded:
    bits = None if not is_sixteen_bit(values) else bits_used(values) if decoding > 1 else 16
    scaled, inverted = to_eight_bits(values, bits or 16), white_is_zero and decoding > 1
    differs = inverted or (bits not in (None, 16) and bool(scaled.any()))
    return Decoded(Image.fromarray(255 - scaled if inverted else scaled), bits, differs)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        # Viewers show an image whose profile is broken as if it had none.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _dark_sixteen_bit_colour(image: ImageFile.ImageFile, path: Path) -> np.ndarray | None:
    """uint16 [H, W, 3], if 16-bit RGB uses 14 bits or fewer. Pillow keeps the high bytes alone."""
    stored = image.tile[0].args if image.tile else None
    layout = re.fullmatch("RGB;16([BLN])", str(stored[0] if isinstance(stored, tuple) else stored))
    if not layout or bits_used(high := np.asarray(image).astype(np.uint16) << 8) == 16:
        return None
    # Told the other byte order, it keeps the low bytes.
    swapped = "RGB;16B" if layout[1].replace("N", sys.byteorder[0].upper()) == "L" else "RGB;16L"
    with Image.open(path, formats=FORMATS) as low:
        low.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in low.tile
        ]
        return high | np.asarray(low)


def _has_more_pages(image: Image.Image) -> bool:
    # A phone's JPEG has previews and depth maps as further frames.
    if image.format == "MPO":
        return False
    try:
        return getattr(image, "is_animated", False)
    except Exception:  # Something damaged follows a first page that is whole.
        return True


def _from_array(values: np.ndarray, decoding: int) -> Image.Image:
    if values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)) or not values.size:
        raise FedDGError(f"an image array is HxW, HxWx3 or HxWx4, and this one has the shape {values.shape}")
    if values.dtype == np.uint8 or (values.dtype == bool and values.ndim == 2):
        return Image.fromarray(values)
    if values.ndim == 2 and values.dtype.kind in "uif":
        return _scaled(values, decoding).image
    if is_sixteen_bit(values):
        levels = (values >> 8).astype(np.uint8)
        if decoding > 1 and (bits := bits_used(values[..., :3])) < 16:
            levels[..., :3] = to_eight_bits(values[..., :3], bits)
        return Image.fromarray(levels)
    if values.dtype.kind == "f" and values.min() >= 0 and values.max() <= 1:
        return Image.fromarray(to_eight_bits(values))
    raise FedDGError(f"an image array is uint8, uint16, or float from 0 to 1, and this one of {values.dtype} is not")
