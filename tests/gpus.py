"""Devices without a GPU: two of PoCL's for OpenCL, a stand-in for CuPy, and NVIDIA's compiler for PTX."""

import ctypes
import functools
import locale
import re
import sys
from pathlib import Path

import host_cupy
import needs
from fatsimd import gpu
from fatsimd.gpu.device import NVRTC_OPTIONS, PRELUDE
from fatsimd.gpu.errors import NoDeviceError


def devices(api):
    if api == "cuda" and sys.modules.get("cupy") is not host_cupy:
        needs.program("g++")
        sys.modules["cupy"] = host_cupy
        sys.modules.pop("fatsimd.gpu.cuda", None)  # an earlier test may have looked for the real one
        gpu._discover.cache_clear()
    try:
        return gpu.devices(api)
    except NoDeviceError as error:
        return needs.lacking(str(error))


@functools.cache
def _nvrtc():
    folder = Path(needs.module("nvidia.cuda_nvrtc").__path__[0], "lib")
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(next(folder.glob("libnvrtc.so.*"))))


def ptx(source, options=NVRTC_OPTIONS):
    """What NVRTC makes of a source in the dialect, for an H100."""
    nvrtc, program, size = _nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    words = [word.encode() for word in (*options, "-arch=compute_90")]
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), (PRELUDE + source).encode(), b"k.cu", 0, None, None
    )
    ours = locale.setlocale(locale.LC_ALL)
    failed = nvrtc.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))
    # NVRTC leaves the locale "C" behind, for the process or for this thread. Python then reads text as ASCII.
    locale.setlocale(locale.LC_ALL, ours)
    ctypes.CDLL(None).uselocale(ctypes.c_void_p(-1))  # LC_GLOBAL_LOCALE
    what = "ProgramLog" if failed else "PTX"
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    getattr(nvrtc, f"nvrtcGet{what}")(program, text := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, text.value.decode()
    return text.value.decode()


def inexact_instructions(text):
    """Those that fuse, approximate or flush, or that ptxas may fuse since they name no rounding."""
    used = set(re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.]*\.f(?:32|64))\s", text, re.M))
    return {name for name in used if re.search(r"^(fma|mad)\.|approx|ftz|\.full|^(add|sub|mul)\.f", name)}
