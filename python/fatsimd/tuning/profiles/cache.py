"""The cache's folder `profiles/`, which has one file for each subject: a model or an audio program."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from fatsimd._errors import FileError
from fatsimd.core.caches import cache_folder
from fatsimd.core.partial_files import replacing

_MAX_SUBJECTS = 32
_LOCK_TIMEOUT_SECONDS = 10


def subject_of(name: str | os.PathLike[str]) -> str:
    """A path is made absolute, so that it names the same subject from any folder. Other names stay."""
    return str(Path(name).resolve()) if os.path.exists(name) else os.fspath(name)  # noqa: PTH110


def files(subject: str | None = None) -> list[Path]:
    """The subject's file if it has one, or without a subject all files, newest first."""
    dated = []
    for path in _folder().glob("*.json") if subject is None else [_path(subject)]:
        with contextlib.suppress(OSError):  # there is none, or another process has just removed it
            dated.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(dated, reverse=True)]


def write(subject: str, text: str) -> None:
    """Replaces the subject's file, and evicts the oldest subjects. The caller holds the `lock`."""
    with replacing(_path(subject)) as file:
        file.write(text.encode())
    for path in files()[_MAX_SUBJECTS:]:
        path.unlink()


def forget(subject: str | None = None) -> int:
    """Removes the subject's profile, or all. Returns how many there were."""
    paths = files(subject)
    if paths:
        with lock():
            for path in paths:
                path.unlink(missing_ok=True)
    return len(paths)


@contextlib.contextmanager
def lock() -> Iterator[None]:
    """Excludes other processes. Any failure to write within the block becomes a FileError."""
    import filelock

    try:
        _folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(_folder() / "lock", _LOCK_TIMEOUT_SECONDS):
            yield
    except (OSError, NotImplementedError) as error:  # a timeout is an OSError too
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"{_folder()}: cannot be written ({cause}); set FATSIMD_CACHE") from None


def _folder() -> Path:
    return cache_folder() / "profiles"


def _path(subject: str) -> Path:
    return _folder() / f"{hashlib.sha256(subject.encode(errors='backslashreplace')).hexdigest()[:32]}.json"
