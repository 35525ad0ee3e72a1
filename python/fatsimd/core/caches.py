"""Files that only save time. Losing one, or being unable to write it, is never an error."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


def cache_folder() -> Path:
    if chosen := os.environ.get("FATSIMD_CACHE"):
        return Path(chosen)
    if sys.platform == "linux":  # the XDG rule is short, and importing platformdirs would slow every start
        base = os.environ.get("XDG_CACHE_HOME", "")
        return Path(base if base.startswith("/") else os.path.expanduser("~/.cache"), "fatsimd")  # noqa: PTH111
    import platformdirs

    return platformdirs.user_cache_path("fatsimd", appauthor=False)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes atomically: yields a temporary file, which is renamed to `path` if the block succeeds."""
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def read_record(name: str, schema: int) -> dict[str, Any] | None:
    """The JSON object stored under `name`, or None if it is missing, damaged or of another schema."""
    try:
        record = json.loads((cache_folder() / name).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and record.get("schema") == schema else None


def write_record(name: str, schema: int, record: dict[str, Any]) -> bool:
    """Returns whether it could be stored."""
    path = cache_folder() / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps({**record, "schema": schema}, indent=1).encode())
    except OSError:
        return False
    return True
