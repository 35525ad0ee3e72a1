"""The launcher: one call's queue on a device, with the compiled kernels and a count of their launches."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fatsimd.exact.gpu.blocks import Block
from fatsimd.exact.gpu.kernels import GROUP, LANES, compiled
from fatsimd.gpu.device import Buffer, Device, Kernel, Queue
from fatsimd.gpu.errors import DeviceError


@dataclass(frozen=True)
class Launcher:
    device: Device
    queue: Queue
    kernels: dict[str, Kernel]
    calls: Counter[str] = field(default_factory=Counter)

    def launch(self, name: str, groups: int, *args: Any) -> None:
        """Python's integers become int32."""
        values = (np.int32(arg) if isinstance(arg, int) else arg for arg in args)
        self.queue.launch(self.kernels[name], groups, LANES if name == "redo" else GROUP, *values)
        self.calls[name] += 1

    def multiply(
        self, substrate: str, block: Block, a: Buffer, b: Buffer, sums: Buffer, continues: bool
    ) -> None:
        """Each plane of `a` times that of `b`, transposed. If it continues, that is added to `sums`."""
        if self.device.api == "opencl":
            extents = block.rows, block.columns, block.terms
            groups = block.planes * block.elements // GROUP
            self.launch("products", groups, a, b, sums, *extents, substrate == "fp8", continues)
            return
        from fatsimd.exact.gpu import cublas

        (cublas.fp8_products if substrate == "fp8" else cublas.int8_products)(block, a, b, sums, continues)
        self.calls["cublasLtMatmul" if substrate == "fp8" else "cublasGemmStridedBatchedEx"] += 1


@contextlib.contextmanager
def on_cuda(index: int | None) -> Iterator[Any]:
    """Gives CuPy, with that device current and its errors translated."""
    import cupy

    from fatsimd.gpu import cuda

    with cuda.translating("CUDA" if index is None else f"cuda:{index}"), cupy.cuda.Device(index):
        yield cupy


@contextlib.contextmanager
def launcher_on(device: Device) -> Iterator[Launcher]:
    """With CUDA, on the caller's stream for that device."""
    with contextlib.ExitStack() as stack:
        if device.api == "cuda":
            from fatsimd.gpu.cuda import StreamQueue

            queue: Queue = StreamQueue(
                device, stack.enter_context(on_cuda(device.index)).cuda.get_current_stream()
            )
        else:
            queue = device.queue()
        try:
            yield Launcher(device, queue, compiled(device))
        except BaseException:
            with contextlib.suppress(DeviceError):
                queue.finish()  # the commands in flight still use their arrays
            raise
