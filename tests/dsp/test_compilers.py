"""The C compiler's command, and what compilers for Windows make of fused loops."""

import re
import sys
from types import SimpleNamespace

import pytest

import children
import needs
from fatsimd import dsp
from fatsimd.dsp.backends import c_compiler, c_source

x86_64_linux = pytest.mark.skipif(
    (sys.platform, c_compiler.platform.machine()) != ("linux", "x86_64"), reason="it reads x86-64 ELF objects"
)
BODY = "volatile vf kept = vf_sqrt(vf_floor(vf_load((const float *)first))); vf_store((float *)last, kept);"


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(c_compiler, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.parametrize("command", ["{}", "{} -O0", '"{}" -O0'])
def test_a_compiler_with_spaces_in_its_path(command, tmp_path, monkeypatch):
    (folder := tmp_path / "Program Files (x86)").mkdir()
    (folder / "cc").write_text(f'#!/bin/sh\nexec {needs.program("cc")} "$@"\n')
    (folder / "cc").chmod(0o755)
    monkeypatch.setenv("CC", command.format(folder / "cc"))
    monkeypatch.setenv("FATSIMD_CACHE", str(tmp_path))
    assert isinstance(dsp.compile(lambda x: x * x, backend="c"), dsp.Program)


def test_on_windows_quotes_go_and_backslashes_stay(windows, monkeypatch):
    monkeypatch.setenv("CC", r'"C:\Program Files\LLVM\clang.exe" -IC:\x')
    assert list(c_compiler._compilers()) == [[r"C:\Program Files\LLVM\clang.exe", r"-IC:\x"]]


@x86_64_linux
def test_clang_for_msvc_compiles_the_loops(windows, tmp_path, monkeypatch):
    (tmp_path / "string.h").write_text(
        "void *memcpy(void *, const void *, size_t), *memset(void *, int, size_t);"
    )
    flags = f"--target=x86_64-pc-windows-msvc -ffreestanding -include stddef.h -I{tmp_path} -c"
    monkeypatch.setenv("CC", f"{needs.program('clang')} {flags}")
    source = c_compiler._source(
        [(target, BODY) for target in (c_source.SSE41, c_source.AVX2, c_source.AVX512)]
    )
    c_compiler._compile(source, tmp_path / "loops.dll")


@x86_64_linux
def test_gcc_for_windows_makes_no_aligned_avx_moves(tmp_path):
    (tmp_path / "loops.c").write_text(c_compiler._source([(c_source.AVX2, BODY), (c_source.AVX512, BODY)]))

    def moves(*flags):
        children.output(needs.program("gcc"), *flags, "-O2", "-c", "loops.c", cwd=tmp_path)
        listing = children.output(needs.program("objdump"), "-d", tmp_path / "loops.o")
        return re.findall(r"vmov(?:aps|apd|dqa)", listing)

    assert moves() and not moves("-D_WIN64")
