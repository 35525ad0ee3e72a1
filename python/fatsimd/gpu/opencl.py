"""Devices through pyopencl."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from fatsimd.gpu.device import Buffer, Device, Kernel, Queue, Traits
from fatsimd.gpu.errors import CompileError, DeviceLostError, DeviceMemoryError, first_error

_NO_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
_launching = threading.Lock()  # a kernel holds its arguments, and threads share kernels


@contextlib.contextmanager
def _translating(who: object) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if error.code in _NO_MEMORY:
            raise DeviceMemoryError(f"{who} is out of memory: {error}") from None
        raise DeviceLostError(f"{who} failed: {first_error(error)}") from None


class _Queue(Queue):
    def __init__(self, device: "_Device") -> None:
        self.device, self._queue = device, cl.CommandQueue(device.context)
        self._events: list[Any] = []  # pyopencl would wait for a copy whose event is dropped

    def _enqueue(self, command: Any, *args: Any, **options: Any) -> None:
        with _translating(self.device):
            self._events.append(command(self._queue, *args, **options))
            self._queue.flush()

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        if array.size:
            self._enqueue(cl.enqueue_copy, buffer, array, is_blocking=False)

    def read(self, array: NDArray[Any], buffer: Buffer) -> None:
        if array.size:
            self._enqueue(cl.enqueue_copy, array, buffer, is_blocking=False)

    def zero(self, buffer: Buffer) -> None:
        self._enqueue(cl.enqueue_fill_buffer, buffer, np.uint32(0), 0, buffer.size)

    def launch(self, kernel: Kernel, groups: int, group_size: int, *args: Buffer | np.generic) -> None:
        with _launching, _translating(self.device):
            for index, arg in enumerate(args):
                kernel.set_arg(index, arg)
            self._enqueue(cl.enqueue_nd_range_kernel, kernel, (groups * group_size,), (group_size,))

    def finish(self) -> None:
        with _translating(self.device):
            events, self._events = self._events, []
            self._queue.finish()
            for event in events:  # only its event tells that a command failed
                event.wait()


class _Device(Device):
    def __init__(self, index: int, device: Any) -> None:
        traits = Traits(
            name=device.name.strip(),
            driver=f"{device.platform.name.strip()} {device.driver_version}",
            is_cpu=bool(device.type & cl.device_type.CPU),
            units=device.max_compute_units,
            memory=device.global_mem_size,
            largest_buffer=device.max_mem_alloc_size,
            shared_memory=device.local_mem_size,
            float64="cl_khr_fp64" in device.extensions,
        )
        super().__init__("opencl", index, traits)
        self._device = device

    @functools.cached_property
    def context(self) -> Any:
        with _translating(self):
            return cl.Context([self._device])

    def _compile(self, source: str) -> dict[str, Kernel]:
        options = ["-w"]
        try:
            if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
                options.append("-cl-fp32-correctly-rounded-divide-sqrt")  # an error where it is not offered
            program = cl.Program(self.context, source).build(options)
            return {kernel.function_name: kernel for kernel in program.all_kernels()}
        except cl.Error as error:
            raise CompileError(f"{self} cannot compile a kernel: {first_error(error)}") from None

    def largest_group(self, kernel: Kernel) -> int:
        with _translating(self):
            return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device))

    def buffer(self, nbytes: int) -> Buffer:
        with _translating(self):
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(-(-nbytes // 4), 1) * 4)

    def pinned(self, nbytes: int) -> NDArray[np.uint8]:
        with _translating(self):
            size, queue = max(nbytes, 1), cl.CommandQueue(self.context)
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
            flags = cl.map_flags.READ | cl.map_flags.WRITE
            array: NDArray[np.uint8] = cl.enqueue_map_buffer(queue, buffer, flags, 0, (size,), np.uint8)[0]
            return array[:nbytes]

    def queue(self) -> Queue:
        with _translating(self):
            return _Queue(self)


def discover() -> Iterator[Device]:
    with _translating("OpenCL"):
        found = []
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):  # a driver without its card must not hide the others
                found += [
                    each for each in platform.get_devices() if each.available and each.compiler_available
                ]
        yield from (_Device(index, device) for index, device in enumerate(found))
