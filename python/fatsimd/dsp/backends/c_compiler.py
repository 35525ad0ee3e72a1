"""Compiles fused loops with whichever C compiler there is, and keeps the result in the cache."""

import contextlib
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fatsimd._errors import UnsupportedError
from fatsimd._native.streams import load_functions
from fatsimd.core import caches, events
from fatsimd.core.partial_files import replacing
from fatsimd.dsp.backends import c_source
from fatsimd.dsp.backends.c_source import Target

_SCHEMA = 1
_SECONDS = 600
_PARAMETERS = "const struct fs_dsp_call *call, size_t first, size_t last"
_TARGETS = {
    "scalar": c_source.SCALAR,
    "sse41": c_source.SSE41,
    **dict.fromkeys(("avx2", "avxvnni"), c_source.AVX2),
    **dict.fromkeys(("avx512", "avx512vnni", "amx"), c_source.AVX512),
}
_FLAGS = "-std=gnu11", "-shared", "-w", "-ffp-contract=off", "-fno-fast-math", "-fno-math-errno"
# Despite _FLAGS, these would link in code that makes the thread which loads it flush subnormals.
_INSTEAD = {"-Ofast": "-O3", "-funsafe-math-optimizations": "-fno-fast-math"}


def target_for(isa: str) -> Target:
    return _TARGETS.get(isa, c_source.BASELINE)


def split_command(command: str) -> list[str]:
    """The program's path may have spaces, with or without quotes around it."""
    ends = [word.end() for word in re.finditer(r"\S+", command)][1:]
    end = next((end for end in reversed(ends) if shutil.which(command[:end])), 0)
    lexer = shlex.shlex(command[end:], posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape, lexer.quotes = "", '"'
    return [command[:end], *lexer] if end else list(lexer)


def _compilers() -> Iterator[list[str]]:
    """CC if it is set, which may have flags; else the system's, and then the ziglang package's."""
    try:
        chosen = split_command(os.environ.get("CC", "").strip())
    except ValueError as error:
        raise UnsupportedError(f'CC is not a command ({error}); correct it, or use backend="vm"') from None
    if chosen:
        yield [_INSTEAD.get(word, word) for word in chosen]
        return
    for name in ("cc", "gcc", "clang"):
        if found := shutil.which(name):
            yield [found]
    if importlib.util.find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]


def _source(bodies: Sequence[tuple[Target, str]]) -> str:
    export = "__declspec(dllexport)" if sys.platform == "win32" else '__attribute__((visibility("default")))'
    intrinsics = c_source.INTRINSICS if any(target.features for target, _ in bodies) else ""
    sections = []
    for target in dict.fromkeys(target for target, _ in bodies):
        functions = [
            f"{export} TARGET void loop{number}({_PARAMETERS}) {{\n{body}\n}}"
            for number, (own, body) in enumerate(bodies)
            if own == target
        ]
        sections.append(c_source.section(target, "\n".join(functions)))
    common = c_source.PREAMBLE + c_source.library_file("dsp.h")
    return "\n".join([common, intrinsics, c_source.with_suffixes("".join(sections)), ""])


def _compile(source: str, library: Path) -> None:
    failures: list[str] = []
    library.with_suffix(".c").write_text(source, "utf-8")
    for compiler in _compilers():
        level = [] if any(word.startswith("-O") for word in compiler) else ["-O2"]
        pic = [] if sys.platform == "win32" else ["-fPIC"]  # a DLL needs none, and clang may refuse it
        command = [*compiler, *level, *pic, *_FLAGS, str(library.with_suffix(".c")), "-o", str(library)]
        try:
            done = subprocess.run(
                command, capture_output=True, errors="replace", timeout=_SECONDS, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            failures.append(f"{compiler[0]}: {error}")
            continue
        if not done.returncode and library.exists():
            for failure in failures:
                events.emit(
                    "fallback", f"{failure}; {compiler[0]} compiled the audio loops instead", reason=failure
                )
            return
        lines = done.stderr.splitlines() or [f"it ended with status {done.returncode}"]
        failures.append(f"{compiler[0]}: {next((line for line in lines if 'error' in line), lines[-1])}")
    raise UnsupportedError(
        f'backend="c" needs gcc or clang ({"; ".join(failures) or "none was found"}). Install one or '
        '`pip install fatsimd[cc]`, or use backend="vm", which gives the same bits'
    )


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def build(bodies: Sequence[tuple[Target, str]]) -> list[int]:
    """The address of each loop's machine code, from one call of the compiler or none."""
    distinct = {body: number for number, body in enumerate(dict.fromkeys(bodies))}
    if not distinct:
        return []
    source, names = _source(list(distinct)), [f"loop{distinct[body]}" for body in bodies]
    identity = source, _FLAGS, os.environ.get("CC"), sys.platform, platform.machine(), platform.libc_ver()[0]
    key = f"dsp/{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
    suffix = ".dll" if sys.platform == "win32" else ".so"
    kept = caches.cache_folder() / f"{key}{suffix}"
    with contextlib.suppress(OSError):  # loading a damaged library could end the process
        if (record := caches.read_record(f"{key}.json", _SCHEMA)) and record.get("sha256") == _digest(kept):
            return load_functions(kept, names)
    try:
        with tempfile.TemporaryDirectory(prefix="fatsimd-", ignore_cleanup_errors=True) as folder:
            _compile(source, built := Path(folder, kept.name))
            with contextlib.suppress(OSError):
                if caches.write_record(f"{key}.json", _SCHEMA, {"sha256": _digest(built)}):
                    with replacing(kept) as file:
                        file.write(built.read_bytes())
                    return load_functions(kept, names)
            return load_functions(built, names)
    except OSError as error:
        raise UnsupportedError(f'the compiled loops cannot be used ({error}); use backend="vm"') from None
