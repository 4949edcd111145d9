"""What a zip's index says, read without `zipfile`, which takes a minute and gigabytes to load a huge one."""

import struct
import zipfile
from pathlib import Path

_ENTRY, _END, _ZIP64_LOCATOR = b"PK\1\2", b"PK\5\6", b"PK\6\7"
_SMALLEST_ENTRY = 46
_BYTES_AT_ONCE = 1 << 24
# The zip64 end record and its locator, which come before the end record.
_ZIP64_BYTES = 56 + 20
# With the end record and the longest comment.
_LONGEST_TAIL = _ZIP64_BYTES + 22 + 0xFFFF


def declared_index(archive: Path) -> tuple[int, int, int]:
    """The index's number of entries, its offset in the file, and its size in bytes."""
    with archive.open("rb") as file:
        start = file.seek(max(archive.stat().st_size - _LONGEST_TAIL, 0))
        tail = file.read()
    if (end := tail.rfind(_END, 0, len(tail) - 18)) < 0:
        raise zipfile.BadZipFile("it does not end as a zip does")
    entries, size = struct.unpack_from("<HI", tail, end + 10)
    if end >= _ZIP64_BYTES and tail.startswith(_ZIP64_LOCATOR, end - 20):
        end -= _ZIP64_BYTES
        entries, size = struct.unpack_from("<QQ", tail, end + 32)
    return entries, max(start + end - size, 0), size


def has_more_entries(archive: Path, limit: int) -> bool:
    entries, offset, size = declared_index(archive)
    if entries > limit or size // _SMALLEST_ENTRY <= limit:
        return entries > limit
    # Some writers let the declared number wrap around at 65,536.
    found = 0
    with archive.open("rb") as file:
        for start in range(offset, offset + size, _BYTES_AT_ONCE):
            file.seek(start)
            found += file.read(_BYTES_AT_ONCE + len(_ENTRY) - 1).count(_ENTRY)
    return found > limit
