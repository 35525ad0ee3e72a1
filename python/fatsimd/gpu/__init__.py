"""GPUs, through OpenCL (pyopencl) or CUDA (CuPy). Nothing here is imported until a device is asked for."""

import functools
import importlib
import importlib.util
import os
import re

from fatsimd._errors import ArgumentError
from fatsimd.gpu.device import Device
from fatsimd.gpu.errors import DeviceError, NoDeviceError

APIS = ("cuda", "opencl")  # a card that has both is used through the first

_INSTALL = {
    "cuda": "CuPy; install the wheel for your driver, such as: pip install 'cupy-cuda12x[ctk]'",
    "opencl": "pyopencl; install it with: pip install 'fatsimd[gpu]'",
}
_started: dict[str, int] = {}  # the process in which each driver was started


def _setting() -> str:
    return os.environ.get("FATSIMD_GPU", "").strip().lower()


def is_wanted() -> bool:
    """Whether the user seems to count on a GPU, and so should hear that none is used."""
    installed = any(map(importlib.util.find_spec, ("cupy", "pyopencl")))
    return installed and _setting() != "off"


def devices(api: str) -> list[Device]:
    """At least one, or a NoDeviceError that says why there is none."""
    setting = _setting()
    chosen = [name.strip() for name in setting.split(",") if name.strip()]
    if setting != "off" and not all(re.fullmatch(r"(cuda|opencl)(:[0-9]+)?", name) for name in chosen):
        raise ArgumentError(
            f"FATSIMD_GPU is {setting!r:.60}; it must be off, or a list such as cuda or opencl:0,opencl:1"
        )
    if chosen and not any(name.startswith(api) for name in chosen):
        raise NoDeviceError(f"FATSIMD_GPU={setting} leaves out {api}")
    if _started.setdefault(api, os.getpid()) != os.getpid():
        raise NoDeviceError(f"{api} does not survive a fork; start processes with the spawn method")
    if isinstance(found := _discover(api), str):
        raise NoDeviceError(found)
    if kept := [device for device in found if not chosen or api in chosen or device.label in chosen]:
        return kept
    raise NoDeviceError(f"FATSIMD_GPU={setting} names none of {', '.join(each.label for each in found)}")


@functools.cache
def _discover(api: str) -> list[Device] | str:
    try:
        module = importlib.import_module(f"fatsimd.gpu.{api}")
    except (ImportError, OSError, RuntimeError) as error:  # a wheel that lacks its driver raises any of these
        cause = str(error).strip().partition("\n")[0]
        return f"{api} cannot be loaded ({cause:.120}). It needs {_INSTALL[api]}"
    try:
        return list(module.discover()) or f"there is no {api} device; install the card's driver"
    except DeviceError as error:
        return f"there is no working {api} driver ({error}); install the card's driver"
