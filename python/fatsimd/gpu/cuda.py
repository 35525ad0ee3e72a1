"""Devices through CuPy."""

import contextlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from fatsimd.gpu.device import NVRTC_OPTIONS, Buffer, Device, Kernel, Queue, Traits
from fatsimd.gpu.errors import CompileError, DeviceLostError, DeviceMemoryError, first_error

_NO_MEMORY = 2  # the status in the runtime's API and in the driver's
_MOST_THREADS_PER_BLOCK = 0  # CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK


@contextlib.contextmanager
def translating(who: object) -> Iterator[None]:
    """Turns what CuPy raises into a DeviceError."""
    try:
        yield
    except DeviceMemoryError:
        raise
    except (RuntimeError, MemoryError) as error:  # the bases of all CuPy's errors from the driver
        if isinstance(error, MemoryError) or getattr(error, "status", 0) == _NO_MEMORY:
            raise DeviceMemoryError(f"{who} is out of memory: {first_error(error)}") from None
        raise DeviceLostError(f"{who} failed: {first_error(error)}") from None


@contextlib.contextmanager
def _using(device: Device) -> Iterator[None]:
    with translating(device), cupy.cuda.Device(device.index):
        yield


class StreamQueue(Queue):
    """A queue on a CUDA stream. That may be the caller's, so that our work stays in order with theirs."""

    def __init__(self, device: Device, stream: Any) -> None:
        self.device, self._stream = device, stream
        self._kept: list[object] = []  # or CuPy's pools would hand their memory to someone else

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        self._kept += buffer, array
        with _using(self.device):
            buffer.data.copy_from_host_async(array.ctypes.data, array.nbytes, self._stream)

    def read(self, array: NDArray[Any], buffer: Buffer) -> None:
        self._kept += buffer, array
        with _using(self.device):
            buffer.data.copy_to_host_async(array.ctypes.data, array.nbytes, self._stream)

    def zero(self, buffer: Buffer) -> None:
        self._kept.append(buffer)
        with _using(self.device):
            buffer.data.memset_async(0, buffer.nbytes, self._stream)

    def launch(self, kernel: Kernel, groups: int, group_size: int, *args: Buffer | np.generic) -> None:
        self._kept += kernel, args
        with _using(self.device):
            kernel((groups,), (group_size,), args, stream=self._stream)

    def finish(self) -> None:
        with _using(self.device):
            self._stream.synchronize()
        self._kept.clear()


class _Device(Device):
    def __init__(self, index: int) -> None:
        facts = cupy.cuda.runtime.getDeviceProperties(index)
        traits = Traits(
            name=facts["name"].decode(errors="replace"),
            driver=f"CUDA {cupy.cuda.runtime.driverGetVersion()}, CuPy {cupy.__version__}",
            is_cpu=False,
            units=facts["multiProcessorCount"],
            memory=facts["totalGlobalMem"],
            largest_buffer=facts["totalGlobalMem"],
            shared_memory=facts["sharedMemPerBlock"],
            float64=True,
            capability=10 * facts["major"] + facts["minor"],
        )
        super().__init__("cuda", index, traits)

    def _compile(self, source: str) -> dict[str, Kernel]:
        # NVRTC 12.4 leaves the thread that calls it in the locale "C", in which Python reads text as ASCII.
        with ThreadPoolExecutor(1, "fatsimd-nvrtc") as thread:
            binary = thread.submit(self._binary, source).result()
        with _using(self):
            module = cupy.cuda.Module()
            module.load(binary)
            return {name: module.get_function(name) for name in re.findall(r"^KERNEL (\w+)\(", source, re.M)}

    def _binary(self, source: str) -> bytes:
        # Not RawModule, which adds -ftz=true after the caller's options and so flushes subnormals.
        with _using(self):
            try:
                return bytes(cupy.cuda.compiler.compile_using_nvrtc(source, NVRTC_OPTIONS)[0])
            except (cupy.cuda.compiler.CompileException, RuntimeError, ImportError, OSError) as error:
                raise CompileError(f"{self} cannot compile a kernel: {first_error(error)}") from None

    def largest_group(self, kernel: Kernel) -> int:
        with _using(self):
            return int(cupy.cuda.driver.funcGetAttribute(_MOST_THREADS_PER_BLOCK, kernel.ptr))

    def buffer(self, nbytes: int) -> Buffer:
        with _using(self):
            return cupy.empty(max(nbytes, 1), np.uint8)

    def pinned(self, nbytes: int) -> NDArray[np.uint8]:
        with _using(self):
            return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(nbytes, 1)), np.uint8, nbytes)

    def queue(self) -> Queue:
        with _using(self):
            return StreamQueue(self, cupy.cuda.Stream())


def discover() -> Iterator[Device]:
    with translating("CUDA"):
        yield from map(_Device, range(cupy.cuda.runtime.getDeviceCount()))
