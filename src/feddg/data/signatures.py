"""Tells a picture from any other file, by its name or else its first bytes."""

import re
from pathlib import Path

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif"}
SUFFIXES |= {".heic", ".heif", ".hif", ".avif"}
_DICOM_SUFFIXES = {".dcm", ".dicom"}
_UNDECODABLE_SUFFIXES = {".jxl", ".jp2", ".ppm", ".pgm"}
# Cameras' raw files and whole slides begin as TIFF does, and would be read as their previews.
_TIFF_CONTAINERS = {".3fr", ".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".srw", ".bif", ".ndpi", ".scn", ".svs"}

_DECODABLE = rb"\xff\xd8\xff|\x89PNG\r\n|II[*+]\0|MM\0[*+]|RIFF....WEBP|GIF8[79]a|BM.{12}[\x0c(48@l|]\0\0\0"
_FORMATS = {
    # Old files have no preamble, and soon come to the tag that names their class.
    "DICOM": rb".{128}DICM|(?=[\x02\x08]\0.\0|\0\x08\0).*(\x08\0\x16\0|\0\x08\0\x16).{4}1\.2\.840\.",
    "AVIF": rb"....ftyp(.{4}){0,8}avi[fs]",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "Netpbm": rb"P[1-6]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s",
}


def is_picture(file: Path) -> bool:
    """Pictures that cannot be decoded count too, so that they stop a run and do not vanish from it."""
    if (suffix := file.suffix.lower()) in SUFFIXES | _UNDECODABLE_SUFFIXES:
        return True
    if suffix in _TIFF_CONTAINERS:
        return False
    if is_dicom(file):
        from feddg.data.dicom import holds_no_image

        return not holds_no_image(file)
    return suffix in _DICOM_SUFFIXES or bool(re.match(_DECODABLE, _head(file), re.DOTALL) or special_format(file))


def is_dicom(file: Path) -> bool:
    """A file with another format's suffix is not opened to find out."""
    return file.suffix.lower() not in SUFFIXES and special_format(file) == "DICOM"


def special_format(file: Path) -> str | None:
    """Its name, for a format beyond the everyday ones."""
    head = _head(file)
    return next((name for name, pattern in _FORMATS.items() if re.match(pattern, head, re.DOTALL)), None)


def _head(file: Path) -> bytes:
    """Empty for a file that cannot be opened, and for a pipe, where reading would never end."""
    try:
        if not file.is_file():
            return b""
        with file.open("rb") as content:
            return content.read(512)
    except OSError:
        return b""
