"""What the gate remembers: baselines, waivers, sanitizer runs and the history.

Unlike a cache's, these writes must not fail silently. What cannot be read is missing evidence.
"""

import datetime
import json
from pathlib import Path

from fatsimd.core.partial_files import replacing
from fatsimd.devtools.bench.report import Record

SCHEMA = 1
_HISTORY = "history.jsonl"


def today() -> datetime.date:
    return datetime.datetime.now(datetime.timezone.utc).date()


def read(folder: Path, name: str) -> Record | None:
    try:
        return _parse((folder / f"{name}.json").read_bytes())
    except OSError:
        return None


def write(folder: Path, name: str, record: Record) -> None:
    path = folder / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps({"schema": SCHEMA, **record}, indent=1).encode())


def remove(folder: Path, name: str) -> None:
    (folder / f"{name}.json").unlink(missing_ok=True)


def history(folder: Path) -> list[Record]:
    """Oldest first."""
    try:
        lines = (folder / _HISTORY).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    return [record for line in lines if (record := _parse(line))]


def remember(folder: Path, run: Record) -> None:
    """The line break comes first, so that a line which was cut short does not spoil the next."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _HISTORY).open("ab") as file:
        file.write(b"\n" * bool(file.tell()) + json.dumps({"schema": SCHEMA, **run}).encode())


def _parse(text: bytes) -> Record | None:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and record.get("schema") == SCHEMA else None
