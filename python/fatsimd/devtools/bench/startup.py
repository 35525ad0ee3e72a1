"""From the start of a process to its first token, with the model's file in the page cache and without."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fatsimd._errors import Error
from fatsimd.core.receipt import unknown
from fatsimd.devtools.bench import peers
from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.bench.settings import Settings
from fatsimd.devtools.bench.subject import Subject


class _Side(NamedTuple):
    command: Sequence[str]
    marker: bytes = b""  # the output that shows that the token is there; by default any output
    cache: str | None = None  # in place of the user's FATSIMD_CACHE


def measure_startup(subject: Subject, settings: Settings, threads: int) -> Record:
    ours = [sys.executable, "-m", "fatsimd", "run", "Hi", "--raw", "-n", "1", "-m", subject.model]
    ours += ["--threads", str(threads), "--kv-cache", settings.kv_cache]
    sides = {"fatsimd": _Side(ours + (["--quant", subject.quant] if subject.quant else []))}
    case = peers.Case(subject.location, threads, 0, settings.kv_cache)
    for peer in settings.peers:  # not at the trial's flags: repacking would only slow a start
        sides[peer.label] = _Side(
            peers.command(peer, case, [peers.Test("generation", 1)], peer.flags, 1), b"samples_ns"
        )

    results: dict[str, Record] = {label: {"warm": [], "cold": []} for label in sides}
    for label, side in sides.items():  # fills the page cache, and whatever caches the program keeps
        if _seconds_until(side) is None:
            if label == "fatsimd":
                raise Error(f"`fatsimd run -m {subject.model}` failed, so its start cannot be timed")
            results[label] = unknown("warm", "it failed") | unknown("cold", "it failed")
    python = []
    packed: Record = {"warm": []}
    with tempfile.TemporaryDirectory() as cache:
        from_cache = _Side([*sides["fatsimd"].command, "--cache-packed"], cache=cache)
        _seconds_until(from_cache)
        for _ in range(settings.repetitions):
            python.append(_seconds_until(_Side([sys.executable, "-c", "print(flush=True)"])))
            _add(packed, "warm", from_cache, ())
            for label, side in sides.items():
                _add(results[label], "warm", side, ())
    for _ in range(settings.repetitions):
        for label, side in sides.items():
            _add(results[label], "cold", side, subject.files)
    own = results.pop("fatsimd") | {"packed": packed["warm"]}
    return {"model": subject.label, "threads": threads, "python": python, **own, "peers": results}


def _add(result: Record, state: str, side: _Side, evicted: Sequence[Path]) -> None:
    if result[state] is None:
        return
    if evicted and not _evict(evicted):
        result |= unknown(state, "the system cannot drop a file from its page cache")
        return
    before = _read_by_children()
    seconds = _seconds_until(side)
    if seconds is None:
        result |= unknown(state, "it failed")
    elif 2 * (_read_by_children() - before) < sum(file.stat().st_size for file in evicted):
        result |= unknown(
            state, "the file was not read from storage: it is mapped by a process, or in memory"
        )
    else:
        result[state].append(seconds)


def _seconds_until(side: _Side) -> float | None:
    """None if the program fails. Its exit is waited for, but not timed."""
    start, seconds, output = time.perf_counter(), None, b""
    with subprocess.Popen(
        side.command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        env=os.environ | {"FATSIMD_CACHE": side.cache} if side.cache else None,
    ) as process:
        while process.stdout and (more := process.stdout.read(1 << 16)):
            output += more
            if seconds is None and side.marker in output:
                seconds = time.perf_counter() - start
    return None if process.returncode else seconds


def _evict(files: Sequence[Path]) -> bool:
    if sys.platform != "linux":
        return False
    try:
        for path in files:
            with path.open("rb") as file:
                os.fdatasync(file.fileno())  # pages that are not yet written cannot be dropped
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError:
        return False
    return True


def _read_by_children() -> int:
    if sys.platform != "linux":
        return 0
    import resource

    return 512 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
