"""Options and output that several commands share."""

import argparse
import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fatsimd._errors import FileError
from fatsimd.core.caches import replacing

if TYPE_CHECKING:
    from fatsimd.llm.generate.engine import Engine

Loader = Callable[[argparse.Namespace], "Engine"]


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        help="a GGUF file, or a Hugging Face folder or repository (default: SmolLM2-360M-Instruct at q8_0)",
    )
    group.add_argument("--quant", metavar="Q", help="quantize on load, to q8_0 or q4_0 for example")
    group.add_argument("--threads", metavar="N", type=int, help="default: the physical performance cores")
    group.add_argument("--context", metavar="N", type=int, help="the most tokens (default: as trained)")
    group.add_argument("--kv-cache", metavar="FORMAT", default="f16", help="f16 (default), q8_0 or f32")
    group.add_argument(
        "--cache-packed", action="store_true", help="keep the packed weights on disk, for a faster start"
    )


def open_engine(arguments: argparse.Namespace) -> "Engine":
    from fatsimd.llm.load import load_engine

    settings = arguments.quant, arguments.threads, arguments.context, arguments.kv_cache
    return load_engine(arguments.model, *settings, arguments.cache_packed)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def check_writable(path: Path) -> None:
    """Fails before the work, not after it."""
    if path.is_dir():
        raise FileError(f"{path}: is a directory; give a file's name")
    if not path.parent.is_dir():
        raise FileError(f"{path}: the directory {path.parent} does not exist")
    if not _is_device(path) and not os.access(path.parent, os.W_OK):
        raise FileError(f"{path}: the directory {path.parent} cannot be written; check its permissions")


def _is_device(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, which must be written to and not replaced."""
    return path.exists() and (not path.is_file() or path.parts[:2] in (("/", "dev"), ("/", "proc")))


def write_file(path: Path, text: str) -> None:
    try:
        with path.open("ab") if _is_device(path) else replacing(path.resolve()) as file:
            file.write(text.encode())
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror}") from None


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends the process at once, which would leave a temporary file behind."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of the steps done and their total. The bar is only drawn on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as progress:
        task = progress.add_task(description, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
