"""What OpenCL and CUDA have in common: devices, and their queues."""

import abc
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fatsimd.core.caches import read_record, write_record

Buffer = Any  # device memory: a pyopencl.Buffer, or a contiguous cupy.ndarray
Kernel = Any

PRELUDE = Path(__file__).with_name("prelude.h").read_text("utf-8")
NVRTC_OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_KEPT_MODULES = 64
_SCHEMA = 1


@dataclass(frozen=True)
class Traits:
    name: str
    driver: str
    is_cpu: bool
    units: int  # compute units, or multiprocessors
    memory: int  # in bytes, as are the next two
    largest_buffer: int
    shared_memory: int  # of a work-group
    float64: bool
    capability: int = 0  # CUDA's, such as 90


class Queue(abc.ABC):
    """Runs its commands in order and without waiting, beside those of other queues. It keeps their arrays
    and buffers alive, and an array must be left alone, until `finish`."""

    device: "Device"

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer = self.device.buffer(array.nbytes)
        self.write(buffer, np.ascontiguousarray(array))
        return buffer

    def download(self, buffer: Buffer, shape: Any, dtype: Any) -> NDArray[Any]:
        """Unlike the other commands it waits, also for all that came before."""
        array = np.empty(shape, dtype)
        self.read(array, buffer)
        self.finish()
        return array

    @abc.abstractmethod
    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        """From a contiguous array to the buffer's start."""

    @abc.abstractmethod
    def read(self, array: NDArray[Any], buffer: Buffer) -> None: ...

    @abc.abstractmethod
    def zero(self, buffer: Buffer) -> None: ...

    @abc.abstractmethod
    def launch(self, kernel: Kernel, groups: int, group_size: int, *args: Buffer | np.generic) -> None:
        """In one dimension. A scalar must have exactly the NumPy type that the kernel declares."""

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

    def cached(self, name: str, field: str, kind: type, find: Callable[[], Any], afresh: bool = False) -> Any:
        """What `find` gives, kept in the cache folder. `name` must contain a `key` of this device."""
        found = None if afresh else (read_record(f"gpu/{name}.json", _SCHEMA) or {}).get(field)
        if not isinstance(found, kind):
            found = find()
            write_record(f"gpu/{name}.json", _SCHEMA, {"device": self.traits.name, field: found})
        return found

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
