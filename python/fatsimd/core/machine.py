"""What the library found on this machine."""

import functools
from pathlib import Path
from typing import NamedTuple

from fatsimd import _native
from fatsimd._errors import OutOfMemoryError, UnsupportedError


class Format(NamedTuple):
    name: str
    block: int  # weights
    bytes: int
    writable: bool


def isa() -> str:
    """The widest instruction set in use, such as "avx2"."""
    return _native.isa()


@functools.cache
def formats() -> dict[str, Format]:
    return {row["name"]: Format(**row) for row in _native.info()["formats"]}


def find_format(name: object) -> Format:
    """Names are GGUF's, in either case."""
    if isinstance(name, str) and name.lower() in formats():
        return formats()[name.lower()]
    raise UnsupportedError(f"the format {name!r} is not supported; the formats are {', '.join(formats())}")


def require_memory(what: str, nbytes: int) -> int:
    """Linux grants memory that it does not have and kills the process later, so check first.

    Returns the bytes that are known to be left after that.
    """
    available = available_memory()
    if available is not None and nbytes > available:
        raise OutOfMemoryError(
            f"not enough memory: {what} needs {nbytes / 1e6:,.0f} MB, but only {available / 1e6:,.0f} MB "
            "are available; use a smaller model or format"
        )
    return 0 if available is None else available - nbytes


def available_memory(root: Path = Path("/")) -> int | None:
    """Free and reclaimable bytes and swap, within this process's cgroups. None where that is unknown."""
    system = _numbers(root / "proc/meminfo")
    if "MemAvailable:" not in system:
        return None
    swap = 1024 * system.get("SwapFree:", 0)
    least = 1024 * system["MemAvailable:"] + swap
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / ("memory" if controllers else "") / level.relative_to("/")
            if (limit := _text(folder / limit_file).strip()).isdigit():
                least = min(least, int(limit) - _numbers(folder / "memory.stat").get(usage, 0) + swap)
    return max(least, 0)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
