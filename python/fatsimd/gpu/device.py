"""What OpenCL and CUDA have in common, and how either can fail."""

import abc
import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fatsimd._errors import Error, OutOfMemoryError, UnsupportedError

Buffer = Any  # device memory: a pyopencl.Buffer, or a contiguous cupy.ndarray
Kernel = Any

PRELUDE = Path(__file__).with_name("prelude.h").read_text("utf-8")
NVRTC_OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_KEPT_MODULES = 64


class DeviceError(Error):
    """A GPU cannot do the work. The CPU still can."""

    reason = "device_error"  # for receipts and events


class NoDeviceError(DeviceError, UnsupportedError):
    """The package, the driver or a fitting device is missing."""

    reason = "no_device"


class CompileError(DeviceError):
    """The driver's compiler refused a kernel."""

    reason = "compile_failed"


class DeviceMemoryError(DeviceError, OutOfMemoryError):
    """The device refused the memory."""

    reason = "out_of_memory"


class DeviceLostError(DeviceError):
    """The device failed while it worked."""

    reason = "device_lost"


@dataclass(frozen=True)
class Traits:
    name: str
    driver: str
    is_cpu: bool
    units: int  # compute units, or multiprocessors
    memory: int  # bytes, as the next two
    largest_buffer: int
    shared_memory: int  # of a work-group
    float64: bool
    capability: int = 0  # CUDA's, such as 90


class Queue(abc.ABC):
    """Runs its commands in order and without waiting, beside those of other queues. It keeps their arrays
    and buffers alive, and an array must be left alone, until `finish`."""

    @abc.abstractmethod
    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        """From a contiguous array to the buffer's start."""

    @abc.abstractmethod
    def read(self, array: NDArray[Any], buffer: Buffer) -> None: ...

    @abc.abstractmethod
    def zero(self, buffer: Buffer) -> None: ...

    @abc.abstractmethod
    def launch(self, kernel: Kernel, groups: int, group_size: int, *args: Buffer | np.generic) -> None:
        """In one dimension. A scalar must have the very NumPy type that the kernel declares."""

    @abc.abstractmethod
    def finish(self) -> None: ...


class Device(abc.ABC):
    """Every method, and those of its queues, raises only DeviceError for what the driver refuses."""

    def __init__(self, api: str, index: int, traits: Traits) -> None:
        self.api, self.index, self.traits = api, index, traits
        self.label = f"{api}:{index}"
        self._kernels: dict[str, dict[str, Kernel]] = {}
        self._compiling = threading.Lock()

    def __str__(self) -> str:
        return f"{self.label} ({self.traits.name})"

    def key(self, *parts: str) -> str:
        """A name for what is cached about this kind of device and its driver."""
        text = repr((self.api, self.traits.name, self.traits.driver, self.traits.units, PRELUDE, parts))
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def compile(self, source: str) -> dict[str, Kernel]:
        """Each KERNEL of a source in the dialect of prelude.h, by name. Nothing is contracted, division and
        square root are IEEE's, and subnormals are kept, as far as the device obeys: see selfcheck.py."""
        with self._compiling:
            kernels = self._kernels.get(source) or self._compile(PRELUDE + source)
            self._kernels.pop(source, None)
            self._kernels[source] = kernels
            if len(self._kernels) > _KEPT_MODULES:
                del self._kernels[next(iter(self._kernels))]
            return kernels

    def has_compiled(self, source: str) -> bool:
        return source in self._kernels

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer, queue = self.buffer(array.nbytes), self.queue()
        queue.write(buffer, np.ascontiguousarray(array))
        queue.finish()
        return buffer

    @abc.abstractmethod
    def _compile(self, source: str) -> dict[str, Kernel]: ...

    @abc.abstractmethod
    def largest_group(self, kernel: Kernel) -> int:
        """The most work-items in a group that this kernel's registers allow."""

    @abc.abstractmethod
    def buffer(self, nbytes: int) -> Buffer: ...

    @abc.abstractmethod
    def pinned(self, nbytes: int) -> NDArray[np.uint8]:
        """Host memory that the device copies from and to while it computes."""

    @abc.abstractmethod
    def queue(self) -> Queue: ...


def first_complaint(log: object) -> str:
    lines = [line.strip() for line in str(log).splitlines() if line.strip()] or ["no message"]
    return next((line for line in lines if "error" in line), lines[0])[:300]
