"""An archive gives all of its files or a message, and so does the folder that it was unpacked to."""

import shutil
import struct
import tarfile
import zipfile

import pytest

from feddg.data import archives, zip_index
from feddg.data.sources import open_data
from feddg.errors import FedDGError
from tests.support import site_names, write_images

NAMES = site_names()


@pytest.fixture
def pack(tmp_path):
    return lambda kind: tmp_path / shutil.make_archive(tmp_path / "packed", kind, write_images(tmp_path / "in", NAMES))


def opened(archive):
    return open_data(archive, archive.parent / "work").listing


def overwritten(content, start, patch):
    return content[:start] + patch + content[start + len(patch) :]


@pytest.mark.parametrize("member", [8, -1])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content, header: content[:header],
        lambda content, header: content[: header + 100],
        lambda content, header: overwritten(content, header + 3, b"?"),
        lambda content, header: overwritten(content, header, bytes(512)),
    ],
)
def test_a_tar_that_is_damaged_or_cut_at_a_header_is_refused(pack, damage, member):
    with tarfile.open(archive := pack("tar")) as tarred:
        header = tarred.getmembers()[member].offset
    archive.write_bytes(damage(archive.read_bytes(), header))
    with pytest.raises(FedDGError, match=r"packed\.tar is damaged or incomplete"):
        opened(archive)


@pytest.mark.parametrize("kind", ["gztar", "bztar", "xztar"])
@pytest.mark.parametrize("damage", [lambda content: content[:-4], lambda content: content[:-8] + b"??" + content[-6:]])
def test_a_compressors_checksum_is_verified(pack, kind, damage):
    archive = pack(kind)
    assert len(opened(archive).images) == 12
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(FedDGError, match="damaged or incomplete"):
        opened(archive)


def test_a_zip_whose_index_hides_entries_is_refused(pack):
    content = (archive := pack("zip")).read_bytes()
    last_but_one = content.rfind(b"PK\1\2", 0, content.rfind(b"PK\1\2"))
    archive.write_bytes(overwritten(content, last_but_one + 32, struct.pack("<H", 999)))
    with pytest.raises(FedDGError, match="damaged or incomplete"):
        opened(archive)


@pytest.mark.parametrize("form", ["plain", "zip64", "understated"])
def test_too_many_entries_are_refused_before_the_index_is_loaded(pack, monkeypatch, form):
    if form == "zip64":
        monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    archive = pack("zip")
    # With its six folders.
    monkeypatch.setattr(archives, "MAX_FILES", 18)
    assert len(opened(archive).images) == 12
    if form == "understated":
        monkeypatch.setattr(zip_index, "_BYTES_AT_ONCE", 7)
        archive.write_bytes(overwritten(archive.read_bytes(), -14, bytes(4)))
    monkeypatch.setattr(archives, "MAX_FILES", 17)
    monkeypatch.delattr(zipfile, "ZipFile")
    with pytest.raises(FedDGError, match="more than the limit"):
        opened(archive)


def test_names_without_the_utf_8_flag_are_those_of_zipfile_and_are_doubted(tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "sites.zip", "w") as zipped:
        for name in site_names(classes=["gr__er", "東京"]):
            zipped.writestr(name, "")
    assert opened(archive).remarks == []
    archive.write_bytes(archive.read_bytes().replace(b"gr__er", "größer".encode("cp850")))
    listing = opened(archive)
    assert {found.label for found in listing.images} == {"größer", "東京"}
    assert "may be wrong: größer. " in listing.remarks[0]
    assert opened(archive).remarks == listing.remarks


@pytest.mark.parametrize("harm", ["zeroed", "lost", "lost before it was sealed"])
def test_a_damaged_unpacked_folder_is_made_again(pack, tmp_path, harm):
    file = opened(archive := pack("tar")).images[0].file
    content = file.read_bytes()
    file.write_bytes(bytes(len(content))) if harm == "zeroed" else file.unlink()
    if harm == "lost before it was sealed":
        next((tmp_path / "work").rglob(".hashes.json")).unlink()
    assert opened(archive).images[0].file.read_bytes() == content
