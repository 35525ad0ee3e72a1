"""Compiles a user's file: Python with a function `effect`, or a graph as JSON."""

import contextlib
import linecache
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fatsimd._errors import Error, FileError
from fatsimd.core.text_files import read_text
from fatsimd.dsp.ir import Graph, ProgramError
from fatsimd.dsp.ir.graph_json import from_json
from fatsimd.dsp.language import tracer
from fatsimd.dsp.program import Program, Source
from fatsimd.dsp.program import compile as compile_program
from fatsimd.dsp.runtime.streams import parameter_values

_LIBRARY_PATHS = (
    str(Path(__file__).parents[2]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<",
)


@contextlib.contextmanager
def _running(path: Path) -> Iterator[None]:
    """Around the user's code: it can import the modules beside it, its prints go to standard error, and an
    exception becomes a ProgramError that shows its line."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    linecache.checkcache()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except ProgramError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, SyntaxError):
            tracer.fail(f"SyntaxError: {error.msg}", f"{error.filename or path}:{error.lineno or 1}")
        lines = [
            f"{frame.filename}:{frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(path) or not frame.filename.startswith(_LIBRARY_PATHS)
        ]
        if not lines:
            raise
        tracer.fail(f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": "), lines[-1])
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)


def load(path: Path) -> Source:
    """Runs a Python file, which can do whatever its author wishes. A JSON file is only read."""
    if path.suffix.lower() == ".json":
        text = read_text(path)
        try:
            return from_json(text)
        except Error as error:
            raise FileError(f"{path}: {error}") from None
    try:
        with path.open("rb") as file:
            if b"\0" in file.peek():
                raise FileError(f"{path}: is not Python in UTF-8; give the effect's .py or .json file first")
            code = file.read()
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}") from None
    module = sys.modules["__effect__"] = types.ModuleType("__effect__")  # dataclasses look it up
    module.__file__ = str(path)
    with _running(path):
        exec(compile(code, str(path), "exec"), vars(module))
    effect: Source | None = getattr(module, "effect", None)
    if not (callable(effect) or isinstance(effect, Graph)):
        raise FileError(f"{path}: has no function `effect`; write `def effect(x): ...`")
    return effect


def source_files(path: Path) -> list[Path]:
    """The effect's file, and the modules that have been imported from its folder."""
    folder = str(path.resolve().parent)
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [*(Path(file) for file in files if isinstance(file, str) and file.startswith(folder)), path]


def takes_input(source: Source) -> bool:
    return source.channels > 0 if isinstance(source, Graph) else tracer.takes_input(source)


def build(
    path: Path,
    source: Source,
    rate: float | None,
    channels: int | None,
    params: Mapping[str, Any],
    **options: Any,
) -> Program:
    """`params` become the defaults, and `options` goes to `dsp.compile`."""
    if isinstance(source, Graph) and rate not in (None, source.sample_rate):
        raise FileError(
            f"{path}: the graph was made for {source.sample_rate:g} Hz, not {rate:g}; "
            f"export it again with --rate {rate:g}, or resample with --rate {source.sample_rate:g}"
        )
    with _running(path):
        program = compile_program(source, rate, channels=channels, **options)
    if not params:
        return program
    graph = program.graph(channels)
    values = {name: parameter_values(graph.parameters, name, value) for name, value in params.items()}
    return compile_program(graph.with_defaults(values), **options)
