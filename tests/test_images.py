"""The decoder reads an image as a person sees it."""

import numpy as np
import pytest
from PIL import Image

from feddg.data import images
from feddg.data.images import UnreadableImage, decode

PICTURE = Image.fromarray(
    np.array([[(200, 30, 30), (30, 200, 30), (30, 30, 200)]], np.uint8).repeat(32, 0).repeat(16, 1)
)


def difference(path, expected):
    return abs(np.asarray(decode(path), int) - np.asarray(expected.convert("RGB"), int)).mean()


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.JPG", "RGB"), ("a.jpeg", "CMYK"), ("a.png", "P"), ("a.Tif", "CMYK"), ("a.webp", "RGBA"), ("写真.bmp", "RGB")],
)
def test_formats_and_modes(tmp_path, name, mode):
    PICTURE.convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    assert difference(tmp_path / name, PICTURE) < 8


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff", "a.webp"])
def test_exif_rotation(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif)
    assert difference(tmp_path / name, PICTURE) < 8


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparency_is_over_white(tmp_path, mode):
    Image.new(mode, (4, 4)).save(tmp_path / "a.png")
    assert difference(tmp_path / "a.png", Image.new("L", (4, 4), 255)) == 0


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_16_bit_ramp_stays_a_ramp(tmp_path, name):
    Image.fromarray((np.arange(256, dtype=np.uint16) * 257)[None]).save(tmp_path / name)
    assert np.asarray(decode(tmp_path / name))[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize(("keep", "cause"), [(0, "empty"), (0.01, "damaged|Truncated"), (0.6, "truncated")])
def test_a_cut_file_is_named(tmp_path, keep, cause):
    Image.effect_noise((64, 64), 60).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(UnreadableImage, match=f"cut.jpg: .*({cause})"):
        decode(path)


def test_too_many_pixels_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    PICTURE.save(tmp_path / "a.png")
    with pytest.raises(UnreadableImage, match="48x32 is over the limit"):
        decode(tmp_path / "a.png")
