"""Replaces a file atomically: the new one is written under a hidden name beside it, and then renamed.

A writer locks its partial file, and the lock ends with the process. So the next writer can tell what a
killed one left from what a live one is writing. Windows needs no lock, since it does not remove an open file.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

_PARTIAL = r"(?s)\.(.+)\.[0-9a-f]{12}\.partial"
# Another file's leftover must also be this old, since some network file systems keep locks to one machine.
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a new file, which takes the name and the mode of `path` if the block succeeds."""
    stem = os.fsencode(path.name[:100])[:200].decode(errors="ignore") or "file"  # a name holds 255 bytes
    _remove_abandoned(path.parent, stem)
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    opener = partial(os.open, mode=0o600 if old else 0o666)  # private until it has the old file's mode
    while True:
        hidden = path.with_name(f".{stem}.{os.urandom(6).hex()}.partial")
        with contextlib.ExitStack() as stack:
            stack.callback(_remove, hidden)
            with open(hidden, "xb", opener=opener) as file:
                stack.enter_context(_locked(file))
                if not hidden.exists():  # another writer removed it just before it was locked
                    continue
                yield file
            if old:
                _copy_permissions(old, hidden)
            hidden.replace(path)
            return


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _locked(file: IO[bytes]) -> Iterator[None]:
    """Through a second descriptor, so that the file stays locked from its closing until it is renamed."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.dup(file.fileno()))
            with contextlib.suppress(OSError):  # without locks, no other writer can lock and remove it
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    """As far as this user and this file system allow."""
    if sys.platform != "win32":
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(path, owner, group)
    with contextlib.suppress(OSError):
        path.chmod(old.st_mode & 0o777)


def _remove_abandoned(folder: Path, stem: str) -> None:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".partial") and (match := re.fullmatch(_PARTIAL, entry.name)):
                with contextlib.suppress(OSError):
                    is_old = time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS
                    if entry.is_file(follow_symlinks=False) and (match[1] == stem or is_old):
                        _remove_unless_locked(Path(entry))


def _remove_unless_locked(path: Path) -> None:
    """Raises OSError if its writer is alive."""
    if sys.platform == "win32":
        path.unlink()
    else:
        import fcntl

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
