"""The CPU's event counters, through Linux's perf_event_open."""

import contextlib
import ctypes
import errno
import os
import platform
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

_SYSTEM_CALLS = {"x86_64": 298, "aarch64": 241}
_EVENTS = {"cycles": 0, "instructions": 1, "cache_misses": 3}  # of PERF_TYPE_HARDWARE
_ATTRIBUTES = struct.Struct("=IIQQQQQ16x")  # the first version of perf_event_attr
_HARDWARE, _WITH_TIMES, _USER_ONLY, _CLOSE_ON_EXEC = 0, 0b11, 0b11 << 5, 8
_READING = struct.Struct("=QQQ")  # the count, the time enabled, the time running


@contextlib.contextmanager
def counting() -> Iterator[dict[str, float | str]]:
    """Counts in all the threads that exist now. Afterwards each event has its count, or why it has none."""
    results: dict[str, float | str] = {}
    with contextlib.ExitStack() as stack:
        opened = {name: _open(event, stack) for name, event in _EVENTS.items()}
        yield results
        for name, files in opened.items():
            results[name] = files if isinstance(files, str) else _total(files)


def _open(event: int, stack: contextlib.ExitStack, kind: int = _HARDWARE) -> list[int] | str:
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
        return "event counters are only read on Linux"
    call, files = ctypes.CDLL(None, use_errno=True).syscall, []
    attributes = ctypes.create_string_buffer(
        _ATTRIBUTES.pack(kind, _ATTRIBUTES.size, event, 0, 0, _WITH_TIMES, _USER_ONLY)
    )
    for thread in Path("/proc/self/task").glob("[0-9]*"):
        any_cpu = no_group = -1
        numbers = map(ctypes.c_long, (int(thread.name), any_cpu, no_group, _CLOSE_ON_EXEC))
        file = call(ctypes.c_long(_SYSTEM_CALLS[platform.machine()]), attributes, *numbers)
        if file >= 0:
            stack.callback(os.close, file)
            files.append(file)
        elif (code := ctypes.get_errno()) != errno.ESRCH:  # ESRCH: the thread has just ended
            return _refusal(code)
    return files or "/proc does not list this process's threads"


def _refusal(code: int) -> str:
    if code in (errno.EACCES, errno.EPERM):
        return "perf_event_open is not permitted; see kernel.perf_event_paranoid, or the container's profile"
    if code in (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP):
        return "the CPU shows no such counter, as in most virtual machines"
    return f"perf_event_open failed: {os.strerror(code)}"


def _total(files: list[int]) -> float | str:
    """The kernel multiplexes counters when there are too few, so each count is scaled to the whole time."""
    readings = [_READING.unpack(os.read(file, _READING.size)) for file in files]
    counts = [count * enabled / running for count, enabled, running in readings if running]
    return sum(counts) if counts else "the system never scheduled the counter"
