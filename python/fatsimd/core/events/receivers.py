"""Receivers that take events out of the process."""

import contextlib
import json
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

from fatsimd._errors import ArgumentError, Error, FileError
from fatsimd.core.checks import real, whole
from fatsimd.core.events.event import Event

_FIRST_PAUSE = 0.25  # seconds; each later one is twice as long


def _encoded(event: Event) -> bytes:
    return json.dumps(event.record(), default=str).encode()


def audit_log(
    path: str | os.PathLike[str], max_bytes: int = 10_000_000, backups: int = 5
) -> Callable[[Event], None]:
    """Appends JSON Lines. A full file becomes PATH.1, that one PATH.2, and so on up to `backups`."""
    file = Path(path).absolute()
    max_bytes, backups = whole("max_bytes", max_bytes, 1, 2**63), whole("backups", backups, 1, 1000)
    names = [file, *(file.with_name(f"{file.name}.{number}") for number in range(1, backups + 1))]
    try:
        file.open("ab").close()
    except OSError as error:
        raise FileError(f"{path}: the audit log cannot be written: {error.strerror}") from None

    def append(event: Event) -> None:
        """The file is opened for each line, so other processes may share, move or remove it."""
        line = _encoded(event) + b"\n"
        if file.is_file() and (size := file.stat().st_size) > 0 and size + len(line) > max_bytes:
            for number in reversed(range(backups)):
                with contextlib.suppress(FileNotFoundError):
                    names[number].replace(names[number + 1])
        with file.open("ab", buffering=0) as opened:
            opened.write(line)

    return append


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """A redirect is a failure, so that events reach only the URL that the user gave."""


def webhook(url: str, timeout: float = 5.0, retries: int = 2) -> Callable[[Event], None]:
    """POSTs each event as JSON. After no answer, 429 or 5xx it retries with exponential backoff."""
    try:
        parts = urllib.parse.urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except (ValueError, AttributeError):
        is_valid = False
    if not is_valid:  # the message leaves the URL out, since it often holds a secret
        raise ArgumentError("the webhook is not a URL such as https://HOST/PATH")
    timeout, retries = real("timeout", timeout, 0.001, 3600), whole("retries", retries, 0, 10)
    opener = urllib.request.build_opener(_NoRedirects)

    def post(event: Event) -> None:
        request = urllib.request.Request(url, _encoded(event), {"Content-Type": "application/json"})
        for attempt in range(retries + 1):
            time.sleep(_FIRST_PAUSE * 2 ** (attempt - 1) if attempt else 0)
            try:
                opener.open(request, timeout=timeout).close()
                return
            except urllib.error.HTTPError as refusal:
                refusal.close()
                cause = f"status {refusal.code}"
                if refusal.code < 500 and refusal.code != 429:
                    break
            except (OSError, HTTPException) as error:
                cause = str(getattr(error, "reason", type(error).__name__))
        raise Error(f"the webhook at {parts.hostname} did not take an event: {cause}")

    return post
