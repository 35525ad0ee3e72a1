"""How much memory macOS and Windows can give. Linux says that in files, which need no ctypes."""

import ctypes
from typing import Any


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total_physical", ctypes.c_uint64),
        ("available_physical", ctypes.c_uint64),
        ("commit_limit", ctypes.c_uint64),
        ("available_commit", ctypes.c_uint64),  # ullAvailPageFile
        ("virtual", ctypes.c_uint64 * 3),
    )


def _library(name: str) -> Any:
    return ctypes.CDLL(name)  # 64-bit Windows has only one calling convention


def on_windows() -> int | None:
    """What this process can still commit, in memory and in the page file."""
    status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
    known = _library("kernel32").GlobalMemoryStatusEx(ctypes.pointer(status))
    return status.available_commit if known else None


def on_macos() -> int | None:
    """The pages that are free, or that the kernel can drop, compress or swap out. Its level is their share
    of all pages, in percent."""
    return _sysctl(b"hw.memsize") * _sysctl(b"kern.memorystatus_level") // 100 or None


def _sysctl(name: bytes) -> int:
    """0 for an unknown name. A value has 32 or 64 bits, and being little-endian, either fits."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    query = _library("/usr/lib/libSystem.B.dylib").sysctlbyname
    return (
        0
        if query(name, ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t())
        else value.value
    )
