"""Tells a picture from any other file, by its name or else its first bytes."""

import re
from pathlib import Path

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif"}
_UNDECODABLE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".ppm", ".pgm"}
# Cameras' raw files and whole slides begin as TIFF does, and would be read as their previews.
_TIFF_CONTAINERS = {".3fr", ".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".srw", ".bif", ".ndpi", ".scn", ".svs"}

_DECODABLE = rb"\xff\xd8\xff|\x89PNG\r\n|II[*+]\0|MM\0[*+]|RIFF....WEBP|GIF8[79]a|BM.{12}[\x0c(48@l|]\0\0\0"
_UNDECODABLE = {
    "DICOM": rb".{128}DICM",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "AVIF": rb"....ftypavi[fs]",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "Netpbm": rb"P[1-6]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s",
}


def is_picture(file: Path) -> bool:
    """Pictures that cannot be decoded count too, so that they stop a run and do not vanish from it."""
    if (suffix := file.suffix.lower()) in SUFFIXES | _UNDECODABLE_SUFFIXES:
        return True
    if suffix in _TIFF_CONTAINERS or file.name == "DICOMDIR":
        return False
    return bool(re.match(_DECODABLE, _head(file), re.DOTALL) or undecodable_format(file))


def undecodable_format(file: Path) -> str | None:
    head = _head(file)
    return next((name for name, pattern in _UNDECODABLE.items() if re.match(pattern, head, re.DOTALL)), None)


def _head(file: Path) -> bytes:
    """Empty for a file that cannot be opened, and for a pipe, where reading would never end."""
    try:
        if not file.is_file():
            return b""
        with file.open("rb") as content:
            return content.read(132)
    except OSError:
        return b""
