"""The peers in C and Faust. Each is a process of its own, since -ffast-math changes a process's
floating-point mode. A design's numbers are put in front of the source, as constants."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fatsimd._errors import Error
from fatsimd.core import caches
from fatsimd.core.statistics import percentile
from fatsimd.devtools.bench.report import new_report
from fatsimd.devtools.bench.sections.audio.cases import Implementation, Implementations
from fatsimd.devtools.bench.sections.audio.coefficients import Design
from fatsimd.devtools.bench.sections.audio.results import FAUST, PLAIN
from fatsimd.dsp.backends.c_compiler import split_command

_TUNED = "C -O3 native"
_PROGRAMS = Path(__file__).parent / "programs"
_FAST = "-O3 -march=native -ffast-math"
_FAUST_VARIANTS = "-scal", "-vec -vs 32", "-vec -lv 1 -vs 256"
_SCALAR_ONLY = "synthesizer"  # each of its vector variants takes minutes to compile, and is slower


class _Unavailable(Exception):
    pass


def _output(*command: object) -> str:
    words = list(map(str, command))
    if not shutil.which(words[0]):
        raise _Unavailable(f"{words[0]} is not installed")
    done = subprocess.run(words, capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise _Unavailable(f"{Path(words[0]).name} failed ({done.stderr.strip()[:200] or done.returncode})")
    return done.stdout


def _c_source(name: str, design: Design) -> str:
    lines = []
    for key, value in design.items():
        if isinstance(value, int):
            lines.append(f"enum {{ {key} = {value} }};")
        else:
            numbers = ", ".join(map(repr, np.ravel(value).tolist()))
            lines.append(f"static const float {key}{'[]' if value.ndim else ''} = {{{numbers}}};")
    return "\n".join([*lines, (_PROGRAMS / f"{name}.c").read_text("utf-8")])


def _faust_source(name: str, design: Design) -> str:
    lines = ['import("stdfaust.lib");']
    for key, value in design.items():
        if np.ndim(value):
            lines += [f"{key}({index}) = {each!r};" for index, each in enumerate(value.tolist())]
        else:
            lines.append(f"{key} = {np.asarray(value).item()!r};")
    return "\n".join([*lines, (_PROGRAMS / f"{name}.dsp").read_text("utf-8")])


def _build(source: str, flags: str, faust_flags: str = "", name: str = "cc") -> Path:
    """The executable, which is kept in the cache."""
    chosen = os.environ.get("CC", "") if name == "cc" else ""
    compiler = split_command(chosen) or [name]
    main, glue = ((_PROGRAMS / file).read_text("utf-8") for file in ("main.c", "faust.c"))
    tools = _output(*compiler, "--version"), faust_flags and _output("faust", "--version")
    identity = source, main, glue, compiler, flags, faust_flags, tools, new_report()["machine"]["cpu"]
    kept = caches.cache_folder() / "bench" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.exe"
    if kept.exists():
        return kept
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
            text, built = Path(folder, "peer.c"), Path(folder, kept.name)
            if faust_flags:
                program = text.with_suffix(".dsp")
                program.write_text(source, "utf-8")
                source = _output("faust", "-lang", "c", "-light", *faust_flags.split(), program) + glue
            text.write_text(source, "utf-8")
            _output(*compiler, *flags.split(), text, _PROGRAMS / "main.c", "-o", built, "-lm")
            return built.replace(kept)
    except OSError as error:
        raise Error(f"{kept.parent}: the peers cannot be built there ({error}); set FATSIMD_CACHE") from None


def implementations(
    name: str, design: Design, audio: Any, outputs: int, folder: Path, seconds: float
) -> Implementations:
    """`audio` is [frames, channels], with no channels for a generator. Faust's flags are chosen by
    timing each variant for `seconds`."""
    (folder / "in").write_bytes(audio.T.tobytes())

    def run(executable: Path, seconds: float) -> float:
        printed = _output(executable, audio.shape[1], len(audio), seconds, folder / "in", folder / "out")
        return percentile(list(map(float, printed.split())), 50)

    def of_program(executable: Path, note: str = "") -> Implementation:
        run(executable, 0)
        output = np.fromfile(folder / "out", np.float32).reshape(2, -1)[:outputs].T
        return Implementation(lambda seconds: run(executable, seconds), output, note)

    def faust() -> Implementation:
        built = {
            f"{flags}, {compiler}": _build(_faust_source(name, design), _FAST, flags, compiler)
            for compiler in ("cc", "clang")
            if compiler == "cc" or shutil.which(compiler)
            for flags in (_FAUST_VARIANTS[:1] if name == _SCALAR_ONLY else _FAUST_VARIANTS)
        }
        best = min(built, key=lambda how: run(built[how], seconds))
        return of_program(built[best], best)

    found: Implementations = {}
    for label, flags in (PLAIN, "-O2"), (_TUNED, _FAST), (FAUST, ""):
        try:
            found[label] = of_program(_build(_c_source(name, design), flags)) if flags else faust()
        except _Unavailable as reason:
            found[label] = str(reason)
    return found
