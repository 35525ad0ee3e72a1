"""The standard streams, as every command has them.

A terminal obeys control characters, so those of a file, a model or a client could rewrite the screen, set the
window's title or fill the clipboard. On a terminal they are shown as escapes; a pipe or a file gets them all.
"""

import contextlib
import errno
import io
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

# C0, DEL and C1, without the tab and the line ends LF and CRLF.
_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)"
# A download's progress bar begins a write with one of these, to return to its line or to go up to it.
_REDRAW = r"\r|(?:\x1b\[A)+"


def visible(text: str) -> str:
    return re.sub(_CONTROL, lambda found: f"\\x{ord(found[0]):02x}", text)


def note(message: object) -> None:
    print(f"note: {message}", file=sys.stderr)


class _Wrapper:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _Terminal(_Wrapper):
    def __init__(self, stream: TextIO, allows_redraw: bool) -> None:
        super().__init__(stream)
        self._allows_redraw = allows_redraw
        self._held = ""  # a CR that ended a write, until the next one shows whether it begins a CRLF

    def write(self, text: str) -> int:
        redraw = found[0] if self._allows_redraw and (found := re.match(_REDRAW, text)) else ""
        rest = self._held + text.removeprefix(redraw)
        self._held = "\r" if rest.endswith("\r") else ""
        self.stream.write(redraw + visible(rest.removesuffix("\r")))
        return len(text)


class _WindowsPipe(_Wrapper):
    """Windows' C library reports a pipe that its reader has closed as EINVAL (python/cpython#79935)."""

    def write(self, text: str) -> int:
        with self._as_broken_pipe():
            return self.stream.write(text)

    def flush(self) -> None:
        with self._as_broken_pipe():
            self.stream.flush()

    @contextlib.contextmanager
    def _as_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.EINVAL:
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise


def text_only(stream: TextIO, allows_redraw: bool = False) -> TextIO:
    """For a stream that leads to a terminal."""
    return cast(TextIO, _Terminal(stream, allows_redraw))


def unguarded(stream: TextIO) -> TextIO:
    """For the package's own drawing."""
    return stream.stream if isinstance(stream, _Terminal) else stream


@contextlib.contextmanager
def standard_streams() -> Iterator[None]:
    # A closed stream is None, and `print(file=None)` would put the notes among the results.
    out, err = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
    if isinstance(out, io.TextIOWrapper):
        # Into a file or a pipe, Windows would write its legacy code page, which loses most characters.
        if sys.platform == "win32" and not out.isatty() and not os.environ.get("PYTHONIOENCODING"):
            out.reconfigure(encoding="utf-8", newline="\n")
        out.reconfigure(errors="replace")  # a console may not have every character of an answer
    if out.isatty():
        out = text_only(out)
    elif sys.platform == "win32":
        out = cast(TextIO, _WindowsPipe(out))
    if err.isatty():
        err = text_only(err, allows_redraw=True)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


def has_unread_input() -> bool:
    """Whether a pipe or a file holds bytes for the standard input now. It neither waits nor takes any."""
    try:
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > os.lseek(descriptor, 0, os.SEEK_CUR)
        return not stat.S_ISCHR(status.st_mode) and _bytes_in_pipe(descriptor) > 0
    except (OSError, ValueError, AttributeError):  # it is closed, or is no file at all
        return False


def _bytes_in_pipe(descriptor: int) -> int:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        return int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0])
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
