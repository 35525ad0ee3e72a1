"""NVIDIA's cuBLASLt, for the fp8 products that CuPy does not bind. Every failure is an OSError."""

import contextlib
import ctypes
import functools
import sys
from typing import Any, NamedTuple

# From library_types.h, cublas_api.h and cublasLt.h.
_R_32F, _R_8F_E4M3 = 0, 28
_COMPUTE_32F = 68
_OP_T = 1
_DESC_TRANSA, _DESC_FAST_ACCUM = 3, 25
_LAYOUT_BATCH_COUNT, _LAYOUT_STRIDED_BATCH_OFFSET = 5, 6


class StatusError(OSError):
    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"{function} gave the status {status}")
        self.status = status


class Context(NamedTuple):
    version: int  # of the cuBLAS that is loaded
    handle: int  # cuBLAS's, which serves cuBLASLt too
    stream: int
    workspace: int
    workspace_bytes: int


class Matrices(NamedTuple):
    """Dense and column-major, one after another on the device."""

    address: int
    batch: int
    rows: int
    columns: int


@functools.cache
def _library(major: int) -> Any:
    """cuBLAS has loaded it already, so its name is enough."""
    return ctypes.CDLL(f"cublasLt64_{major}.dll" if sys.platform == "win32" else f"libcublasLt.so.{major}")


def multiply_fp8(context: Context, a: Matrices, b: Matrices, sums: Matrices, beta: float) -> None:
    """sums = a^T b + beta sums, of E4M3 in float32. Fast accumulation, which keeps fewer bits, is off."""
    library, address, stack = _library(context.version // 10000), ctypes.c_void_p, contextlib.ExitStack()

    def call(name: str, *args: Any) -> None:
        if status := getattr(library, f"cublasLt{name}")(*args):
            raise StatusError(f"cublasLt{name}", status)

    def descriptor(kind: str, args: tuple[Any, ...], attributes: dict[int, Any]) -> Any:
        made = address()
        call(f"{kind}Create", ctypes.pointer(made), *args)
        stack.callback(call, f"{kind}Destroy", made)
        for key, value in attributes.items():
            call(
                f"{kind}SetAttribute", made, key, ctypes.pointer(value), ctypes.c_size_t(ctypes.sizeof(value))
            )
        return made

    def described(x: Matrices, element: int) -> tuple[Any, Any]:
        extents = element, ctypes.c_uint64(x.rows), ctypes.c_uint64(x.columns), ctypes.c_int64(x.rows)
        batch = {
            _LAYOUT_BATCH_COUNT: ctypes.c_int32(x.batch),
            _LAYOUT_STRIDED_BATCH_OFFSET: ctypes.c_int64(x.rows * x.columns),
        }
        return address(x.address), descriptor("MatrixLayout", extents, batch)

    with stack:
        options = {_DESC_TRANSA: ctypes.c_int32(_OP_T), _DESC_FAST_ACCUM: ctypes.c_int8(0)}
        results = described(sums, _R_32F)
        call(
            "Matmul",
            address(context.handle),
            descriptor("MatmulDesc", (_COMPUTE_32F, _R_32F), options),
            ctypes.pointer(ctypes.c_float(1)),
            *described(a, _R_8F_E4M3),
            *described(b, _R_8F_E4M3),
            ctypes.pointer(ctypes.c_float(beta)),
            *results,
            *results,
            None,  # its heuristic chooses the algorithm
            address(context.workspace),
            ctypes.c_size_t(context.workspace_bytes),
            address(context.stream),
        )
