"""Files that only save time. Losing one, or being unable to write it, is never an error."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from fatsimd.core.partial_files import replacing


def cache_folder() -> Path:
    if chosen := os.environ.get("FATSIMD_CACHE"):
        return Path(chosen)
    if sys.platform == "linux":  # the XDG rule is short, and importing platformdirs would slow every start
        base = os.environ.get("XDG_CACHE_HOME", "")
        return Path(base if base.startswith("/") else os.path.expanduser("~/.cache"), "fatsimd")  # noqa: PTH111
    import platformdirs

    return platformdirs.user_cache_path("fatsimd", appauthor=False)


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
