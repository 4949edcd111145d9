"""Shows a DICOM image as a viewer does by default, and reads whose it is."""

import warnings
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from pydicom import Dataset, pixels, uid
from pydicom.multival import MultiValue

from feddg.errors import require_extra

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# Decoders round differently, so each compression has one, whatever else is installed.
_DECODERS = {
    uid.RLELossless: "pydicom",
    **dict.fromkeys(
        [*uid.JPEG2000TransferSyntaxes, *uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes], "pylibjpeg"
    ),
    uid.JPEGBaseline8Bit: "pillow",
}
_MOST_STRETCH = 10


def holds_no_image(file: Path) -> bool:
    """As a report, an index, a mask or a dose map does. A damaged file may have held one."""
    header = _header(file)
    kind = header.get("SOPClassUID")
    is_other = isinstance(kind, uid.UID) and kind and "Image" not in kind.name and "Rows" not in header
    return bool(is_other) or header.get("Modality") in ("SEG", "RTDOSE") or "FileSetID" in header


def patient_of(file: Path) -> dict[str, str]:
    """What may tell one patient from another, the best first. Anonymising often leaves the study alone."""
    header = _header(file)
    return {name: str(header.get(name) or "").strip() for name in ("PatientID", "StudyInstanceUID")}


def open_dicom(file: Path) -> Dataset:
    """Its pixels stay on disk until `shown` needs them."""
    stored = pydicom.dcmread(file, defer_size="64 KB", force=True)
    if not (any(name in stored for name in _PIXELS) and "Rows" in stored and "Columns" in stored):
        raise ValueError("it is DICOM without pixels: cut short, or no image")
    if not stored.file_meta.get("TransferSyntaxUID"):
        implicit, little = stored.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        stored.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return stored


def shown(stored: Dataset) -> tuple[Image.Image, list[str]]:
    """The middle frame in 8 bits, and what a user should be told of it."""
    frames = int(stored.get("NumberOfFrames") or 1)
    values, kind = _frame(stored, frames // 2), stored.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, stored)[..., :3]
        # Some palettes of 16 bits use only the lower 8.
        levels = colours / (65535 if colours.max() > 255 else 255)
    elif values.ndim == 3:
        levels = values / np.float32(2**stored.BitsStored - 1)
    else:
        levels = _grey(values, stored, frames // 2)
        if kind == "MONOCHROME1" or stored.get("PresentationLUTShape") == "INVERSE":
            levels = 1 - levels
    image = _with_square_pixels(Image.fromarray(np.rint(np.clip(levels, 0, 1) * 255).astype(np.uint8)), stored)
    image.info["icc_profile"] = stored.get("ICCProfile")
    caveats = {
        "of several DICOM frames, as a volume or a clip is, of which only the middle one is read": frames > 1,
        "marked as showing who the patient is, which a report's pictures would too (--no-images leaves them out)": (
            stored.get("BurnedInAnnotation") == "YES"
        ),
    }
    return image, [caveat for caveat, applies in caveats.items() if applies]


def _header(file: Path) -> Dataset:
    """Empty for a damaged file, which decoding will name."""
    names = ["SOPClassUID", "Modality", "Rows", "FileSetID", "PatientID", "StudyInstanceUID"]
    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=[*names])
            # Values are parsed on first use.
            list(header)
    except Exception:  # pydicom meets damaged input with errors of any type.
        return Dataset()
    return header


def _frame(stored: Dataset, index: int) -> np.ndarray:
    syntax = stored.file_meta.TransferSyntaxUID
    if syntax not in _DECODERS and syntax not in uid.UncompressedTransferSyntaxes:
        raise ValueError(f"it is DICOM compressed as {syntax.name}, which feddg does not read")
    decoder = _DECODERS.get(syntax, "")
    if decoder == "pylibjpeg" and syntax not in uid.JPEG2000TransferSyntaxes:
        require_extra("libjpeg", "codecs")
    try:
        return pixels.pixel_array(stored, index=index, decoding_plugin=decoder)
    except RuntimeError as error:
        raise ValueError(f"its {syntax.name} data is damaged ({' '.join(str(error).split())})") from error


def _grey(values: np.ndarray, stored: Dataset, frame: int) -> np.ndarray:
    """From 0 for the darkest to 1, by PS3.3 C.11: the rescale, then the first window or else the first table."""
    measured = pixels.apply_modality_lut(values, _part(stored, frame, "PixelValueTransformationSequence"))
    view = _part(stored, frame, "FrameVOILUTSequence")
    centre, width = _first(view.get("WindowCenter")), _first(view.get("WindowWidth"))
    if centre is not None and width is not None and width > 0:
        return _windowed(measured.astype(np.float32), centre, width, view.get("VOILUTFunction"))
    if tables := view.get("VOILUTSequence"):
        return pixels.apply_voi(np.rint(measured).astype(np.int64), view) / (2 ** tables[0].LUTDescriptor[2] - 1)
    if values.dtype == np.uint8 and np.array_equal(measured, values):
        return values / (2**stored.BitsStored - 1)
    # The corners outside a scanner's field of view are no measurement.
    inside = measured[np.isfinite(measured) & (values != stored.get("PixelPaddingValue"))]
    low, high = (float(inside.min()), float(inside.max())) if inside.size else (0, 0)
    return np.nan_to_num((measured.astype(np.float32) - low) / ((high - low) or 1))


def _windowed(values: np.ndarray, centre: float, width: float, function: str | None) -> np.ndarray:
    """pydicom's own windowing leaves the range of its output to the file's bit depth and rescale."""
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2
    if function == "LINEAR_EXACT" or width < 1:
        return (values - centre) / width + 0.5
    return (values - (centre - 0.5)) / max(width - 1, 1e-6) + 0.5


def _with_square_pixels(image: Image.Image, stored: Dataset) -> Image.Image:
    spacing = stored.get("PixelAspectRatio") or stored.get("PixelSpacing") or stored.get("ImagerPixelSpacing")
    if not (isinstance(spacing, MultiValue) and len(spacing) == 2 and all(spacing)):
        return image
    tall = float(spacing[0]) / float(spacing[1])
    if not 1 / _MOST_STRETCH < tall < _MOST_STRETCH:
        return image
    size = round(image.width * max(1 / tall, 1)), round(image.height * max(tall, 1))
    return image.resize(size, Image.Resampling.BILINEAR)


def _part(stored: Dataset, frame: int, name: str) -> Dataset:
    """An enhanced file keeps these attributes for each frame, or for all, in a sequence of their own."""
    own = list(stored.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    groups = [*own, *(stored.get("SharedFunctionalGroupsSequence") or [])]
    return next((group[name][0] for group in groups if group.get(name)), stored)


def _first(value: object) -> float | None:
    first = value[0] if isinstance(value, MultiValue) else value
    return None if first in (None, "") else float(str(first))
