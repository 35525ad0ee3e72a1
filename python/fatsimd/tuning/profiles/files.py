"""Profiles as JSON, and the one that the cache keeps for each subject in `profiles/`."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fatsimd._errors import FileError
from fatsimd.core.caches import cache_folder, replacing
from fatsimd.core.output_files import writing
from fatsimd.core.text_files import Source, read_text, source_name
from fatsimd.tuning.profiles.profile import MOST_ROWS, MOST_SPANS, TABLES, Cost, Profile, Rate, Span

_SCHEMA = 1
_MOST_SUBJECTS = 32
_REMEMBERED_SECONDS = 3600  # of work. Older counts fade, so that a change in the work comes through
_LOCK_SECONDS = 10


def to_document(profile: Profile) -> dict[str, Any]:
    def rates(table: Any) -> list[dict[str, Any]]:
        return [{"name": name, **rate._asdict()} for name, rate in table.items()]

    return {
        "schema": _SCHEMA,
        "kind": "profile",
        "subject": profile.subject,
        "axes": list(profile.axes),
        "shapes": [{"sizes": list(key), **cost._asdict()} for key, cost in sorted(profile.shapes.items())],
        "operations": [
            {"site": site, "size": size, **cost._asdict()}
            for (site, size), cost in sorted(profile.operations.items())
        ],
        "conditions": rates(profile.conditions),
        "parameters": rates(profile.parameters),
        "spans": [list(span) for span in profile.spans],
    }


def to_json(profile: Profile) -> str:
    return json.dumps(to_document(profile), separators=(",", ":")) + "\n"


def write_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    with writing(path) as file:
        file.write(to_json(profile).encode())


def read_profile(source: Source) -> Profile:
    name, advice = source_name(source), "make one with `fatsimd profile run --output FILE`"
    try:
        document = json.loads(read_text(source))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{name}: is not JSON ({error}), so it is no profile; {advice}") from None
    if not isinstance(document, dict) or document.get("kind") != "profile":
        raise FileError(f"{name}: is JSON, but no profile; {advice}")
    if (schema := document.get("schema")) != _SCHEMA:
        raise FileError(f"{name}: has schema {schema!r:.20}, but this fatsimd reads {_SCHEMA}; upgrade it")
    try:
        return _from_document(document)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FileError(f"{name}: the profile is damaged ({cause}); {advice}") from None


def _from_document(document: dict[str, Any]) -> Profile:
    def cost(row: Any) -> Cost:
        return Cost(_count(row["calls"], 1), _count(row["nanoseconds"], 1))

    def rates(rows: Any) -> dict[str, Rate]:
        return {
            _text(row["name"]): Rate(_count(row["held"], 0, _count(row["tested"], 1)), row["tested"])
            for row in rows
        }

    axes = tuple(map(_text, document["axes"]))
    shapes = {tuple(map(_count, row["sizes"])): cost(row) for row in document["shapes"]}
    if not axes or any(len(sizes) != len(axes) for sizes in shapes):
        raise ValueError("its shapes do not match its axes")
    if any(len(document[name]) > MOST_ROWS for name in TABLES) or len(document["spans"]) > MOST_SPANS:
        raise ValueError("a table is too long")
    return Profile(
        _text(document["subject"]),
        axes,
        shapes,
        {(_text(row["site"]), _count(row["size"])): cost(row) for row in document["operations"]},
        rates(document["conditions"]),
        rates(document["parameters"]),
        tuple(Span(_text(name), *map(_count, numbers)) for name, *numbers in document["spans"]),
    )


def _count(value: Any, least: int = 0, most: int = 1 << 80) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{value!r:.30} is no possible count")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.30} is no name")
    return value


def subject_of(name: str | os.PathLike[str]) -> str:
    """A path is the same from any folder; a repository's name is no path."""
    return str(Path(name).resolve()) if os.path.exists(name) else os.fspath(name)  # noqa: PTH110


def stored(subject: str | None = None) -> Profile | None:
    """The subject's, or the latest. A damaged one counts as none."""
    for path in _newest_first() if subject is None else [_path(subject)]:
        with contextlib.suppress(FileError):
            return read_profile(path)
    return None


def store(profile: Profile) -> None:
    """Adds it to its subject's. Any number of processes may do that at once."""
    with _locked():
        total = Profile(profile.subject, profile.axes)
        if (earlier := stored(profile.subject)) and earlier.axes == profile.axes and earlier.seconds:
            total = earlier.scaled(min(_REMEMBERED_SECONDS / earlier.seconds, 1))
        with replacing(_path(profile.subject)) as file:
            file.write(to_json(total + profile).encode())
        for path in _newest_first()[_MOST_SUBJECTS:]:
            path.unlink()


def forget(subject: str | None = None) -> int:
    """Removes the subject's profile, or all. Returns how many there were."""
    paths = [path for path in _newest_first() if subject is None or path == _path(subject)]
    if paths:
        with _locked():
            for path in paths:
                path.unlink(missing_ok=True)
    return len(paths)


def _folder() -> Path:
    return cache_folder() / "profiles"


def _path(subject: str) -> Path:
    return _folder() / f"{hashlib.sha256(subject.encode(errors='backslashreplace')).hexdigest()[:32]}.json"


def _newest_first() -> list[Path]:
    dated = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(OSError):  # another process has just removed it
            dated.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(dated, reverse=True)]


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    import filelock

    try:
        _folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(_folder() / "lock", _LOCK_SECONDS):
            yield
    except (OSError, NotImplementedError) as error:  # a timeout is an OSError too
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"{_folder()}: cannot be written ({cause}); set FATSIMD_CACHE") from None
