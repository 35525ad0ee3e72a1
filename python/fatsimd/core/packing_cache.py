"""Packed matrices on disk. A hit maps the file, so nothing is packed, copied or even read in advance.

A file is a header, a JSON index of each matrix's offset and length, and the matrices. A wrong key,
length or index makes it a miss. The matrices' own bytes are not checked: that would cost what a hit saves.
"""

import contextlib
import hashlib
import json
import mmap
import os
import re
import struct
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from fatsimd import _native
from fatsimd._errors import ArgumentError
from fatsimd.core.caches import cache_folder, replacing

_MAGIC = b"fatsimd packed 1"
_HEADER = struct.Struct("<16s32sQII")  # the magic, the key, the file's length, the index's length and CRC
_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_ABANDONED_SECONDS = 3600
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def size_limit() -> int:
    text = os.environ.get("FATSIMD_PACKED_LIMIT") or "8G"
    if not (match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?", text.upper())):
        raise ArgumentError(f"FATSIMD_PACKED_LIMIT is {text!r}; it must be a size such as 500M or 8G")
    return int(float(match[1]) * _UNITS[match[2]])


def make_key(*sources: Any) -> str:
    """`sources` say what was packed. The key has the numerics version too, since weights may be quantized."""
    build = _native.info()["build"]
    facts = [sources, build["version"], build["packing"], build["numerics"]]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def read(key: str) -> dict[str, memoryview] | str:
    """Each matrix's bytes by its name, or the reason why there are none."""
    path = _path(key)
    try:
        with path.open("rb") as file:
            contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        matrices = _parse(memoryview(contents), key)
    except (FileNotFoundError, NotADirectoryError):
        return "not_cached"
    except OSError:
        return "unreadable"
    except (ValueError, TypeError, RecursionError, struct.error):
        return "unsound_file"
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # for pages that must be read from the disk again
            contents.madvise(mmap.MADV_HUGEPAGE)
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by this time, since access times are often not kept
    return matrices


def write(key: str, matrices: Mapping[str, _native.Matrix]) -> str | None:
    """Returns None if the matrices were stored, and otherwise the reason why not."""
    extents, end = {}, 0
    for name, matrix in matrices.items():
        extents[name] = end, matrix.nbytes
        end += _aligned(matrix.nbytes)
    index = json.dumps(extents).encode()
    length, limit, path = _aligned(_HEADER.size + len(index)) + end, size_limit(), _path(key)
    if length > limit:
        return "over_limit"
    header = _HEADER.pack(_MAGIC, key.encode(), length, len(index), zlib.crc32(index))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _evict(path, limit - length)
        with replacing(path) as file:
            _write_aligned(file, [memoryview(header + index), *(each.packed() for each in matrices.values())])
            file.flush()
            os.fsync(file.fileno())  # without it, a crash could leave a file of the right length with holes
        _evict(path, limit - length)  # others may have written meanwhile
    except OSError:
        return "unwritable"
    return None


def _path(key: str) -> Path:
    return cache_folder() / "packed" / f"{key}.packed"


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _parse(contents: memoryview, key: str) -> dict[str, memoryview]:
    *identity, index_bytes, checksum = _HEADER.unpack_from(contents)
    index = contents[_HEADER.size : _HEADER.size + index_bytes]
    if identity != [_MAGIC, key.encode(), len(contents)] or zlib.crc32(index) != checksum:
        raise ValueError("not the file that was written under this key")
    data = contents[_aligned(_HEADER.size + index_bytes) :]
    return {
        name: data[start : start + size] for name, (start, size) in dict(json.loads(bytes(index))).items()
    }


def _write_aligned(file: IO[bytes], pieces: Iterable[memoryview]) -> None:
    """Writes whole huge pages at a time, so that Linux can cache them as such, and later map them as such."""
    pending = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _HUGE_PAGE):
            pending += piece[start : start + _HUGE_PAGE]
            if len(pending) >= _HUGE_PAGE:
                file.write(pending[:_HUGE_PAGE])
                del pending[:_HUGE_PAGE]
        pending += bytes(-len(piece) % _ALIGNMENT)
    file.write(pending)


def _evict(kept: Path, room: int) -> None:
    """Removes the least recently used files until all but `kept` fit in `room` bytes. A process that has
    mapped a removed file can go on using it."""
    others = []
    for path in kept.parent.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.suffix == ".packed" and path != kept:
                others.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    for _, size, path in sorted(others, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()
