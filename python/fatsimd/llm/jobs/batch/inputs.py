"""Reads and checks a batch's whole input, and keeps it on disk for the run."""

import contextlib
import json
import pickle
import re
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from fatsimd._errors import ArgumentError, FileError
from fatsimd.core.text_files import Source, read_pieces, source_name, split_lines
from fatsimd.llm.generate.openai_options import finite
from fatsimd.llm.generate.options import Options
from fatsimd.llm.jobs.batch.requests import Defaults, Request, checked_request

_MOST_KEYS_NOTED = 8
_LONGEST_LINE = 1 << 24  # characters, which is 16 for each token of a context of a million
_NOT_SPACE = re.compile(r"\S")
_LEADING_ID = re.compile(r'\s*\{\s*"(?:custom_)?id"\s*:\s*("(?:[^"\\]|\\.){0,1000}"|\d{1,20}(?=\s*,))')


class _LongLine(NamedTuple):
    """Stands for a line that is not read to its end. Its id is known if that is its first key."""

    id: Any


@dataclass(frozen=True)
class Input:
    """A private copy, so the input may be a pipe, or be edited during the run. One iterator at a time."""

    name: str
    count: int
    _copy: IO[bytes]

    def __iter__(self) -> Iterator[Request]:
        self._copy.seek(0)
        for _ in range(self.count):
            yield pickle.load(self._copy)


@contextlib.contextmanager
def checked_input(source: Source, defaults: Defaults, folder: Path) -> Iterator[Input]:
    """The copy is a nameless file in `folder`, since the system's temporary folder may be memory."""
    with tempfile.TemporaryFile(dir=folder) as copy:
        try:
            count = _copy_checked(source, defaults, copy)
        except OSError as error:
            with contextlib.suppress(OSError):  # closing tries to write again
                copy.close()
            raise FileError(
                f"{folder.absolute()}: cannot hold a temporary copy of the input: {error.strerror}"
            ) from None
        yield Input(source_name(source), count, copy)


def _copy_checked(source: Source, defaults: Defaults, copy: IO[bytes]) -> int:
    name, count = source_name(source), 0
    keys: set[str] = set()
    for line, entry in _entries(name, source):
        with _errors_at(name, line):
            if isinstance(entry, _LongLine):
                refusal = f"the request's line has more than {_LONGEST_LINE:,} characters; shorten it"
                request = Request(count, line, entry.id, None, None, {}, Options(), {}, refusal)
            else:
                request = checked_request(entry, count, line, defaults)
            pickle.dump(request, copy)
        count += 1
        if len(keys) < _MOST_KEYS_NOTED:
            keys |= request.extra.keys() - {"metadata"}
    copy.flush()
    if not count:
        raise FileError(f'{name}: holds no requests; write one on each line, such as {{"prompt": "Hi"}}')
    if keys:
        noted = ", ".join(f"{key!r:.40}" for key in sorted(keys)[:_MOST_KEYS_NOTED])
        warnings.warn(f'{name}: not settings, and only copied to "extra": {noted}', stacklevel=1)
    return count


@contextlib.contextmanager
def _errors_at(name: str, line: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise FileError(
            f"{name}: line {error.lineno if error.lineno > 1 else line}: is not JSON ({cause}); "
            "write each request on one line, as an object or a quoted string"
        ) from None
    except RecursionError:
        raise FileError(f"{name}: line {line}: nests too deeply; flatten it") from None
    except ValueError as error:
        raise FileError(f"{name}: line {line}: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ArgumentError(f"has the key {key!r:.40} twice; keep one")
        found[key] = value
    return found


_JSON = json.JSONDecoder(object_pairs_hook=_object, parse_float=finite, parse_constant=finite, strict=False)


def _entries(name: str, source: Source) -> Iterator[tuple[int, Any]]:
    pieces, head = read_pieces(source), [""]
    while not head[-1].strip() and (piece := next(pieces, None)) is not None:
        head.append(piece)
    if head[-1].lstrip().startswith("["):
        yield from _items(name, split_lines(chain(head, pieces)))
        return
    for line, text in split_lines(chain(head, pieces), _LONGEST_LINE):
        with _errors_at(name, line):
            if len(text) > _LONGEST_LINE:
                entry = _LongLine(_JSON.decode(found[1]) if (found := _LEADING_ID.match(text)) else None)
            else:
                entry = _JSON.decode(text.strip())
        yield line, entry


def _items(name: str, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    """The items of a file that is one array, each with the line that it begins on."""
    pieces, last = [], 1
    for line, text in lines:
        pieces.append("\n" * (line - last) + text)
        last = line
    text = "".join(pieces)

    def skip_space(start: int) -> int:
        return found.start() if (found := _NOT_SPACE.search(text, start)) else len(text)

    at, counted, line = skip_space(text.index("[") + 1), 0, 1
    while not text.startswith("]", at):
        line, counted = line + text.count("\n", counted, at), at
        with _errors_at(name, line):
            entry, end = _JSON.raw_decode(text, at)
            if not text.startswith((",", "]"), at := skip_space(end)):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        yield line, entry
        at = skip_space(at + text.startswith(",", at))
    with _errors_at(name, line):
        if (end := skip_space(at + 1)) < len(text):
            raise json.JSONDecodeError("Text after the array", text, end)
