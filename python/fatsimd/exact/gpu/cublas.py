"""Narrow products on tensor cores: int8 through CuPy's cuBLAS, and fp8 through cuBLASLt, which CuPy lacks.

Both want each operand's terms adjacent ("TN") and all extents and addresses multiples of 16. cuBLAS is
column-major, so it is asked for the transposed sums: B's residues are its first factor."""

import contextlib
from collections.abc import Iterator

import cupy
import numpy as np

from fatsimd._native import cublaslt
from fatsimd.exact.gpu.blocks import Block
from fatsimd.gpu.device import Buffer
from fatsimd.gpu.errors import DeviceError, DeviceMemoryError, NoDeviceError, NotSupportedError, first_error

# From library_types.h and cublas_api.h.
_R_8I, _R_32I = 3, 10
_COMPUTE_32I = 72
_OP_N, _OP_T = 0, 1
_POINTER_MODE_HOST = 0
_GEMM_DEFAULT = -1
_ALLOC_FAILED, _ARCH_MISMATCH, _NOT_SUPPORTED = 3, 8, 15

_LT_WORKSPACE = 32 << 20  # what NVIDIA advises from Hopper on


@contextlib.contextmanager
def _statuses() -> Iterator[None]:
    """These leave the device usable. CUDA's own statuses give the same numbers other meanings."""
    try:
        yield
    except (cupy.cuda.cublas.CUBLASError, cublaslt.StatusError) as error:
        if error.status == _ALLOC_FAILED:
            raise DeviceMemoryError(f"cuBLAS is out of memory: {first_error(error)}") from None
        if error.status in (_ARCH_MISMATCH, _NOT_SUPPORTED):
            raise NotSupportedError(f"cuBLAS does not support this product: {first_error(error)}") from None
        raise


def version() -> int:
    """Call it first, since it loads the library."""
    try:
        with _statuses():
            return int(cupy.cuda.cublas.getVersion(cupy.cuda.get_cublas_handle()))
    except DeviceError:
        raise
    except Exception as error:  # the loaders under CuPy have errors of their own, with no other common base
        raise NoDeviceError(f"CuPy cannot start cuBLAS: {first_error(error)}") from None


@_statuses()
def int8_products(block: Block, a: Buffer, b: Buffer, sums: Buffer, continues: bool) -> None:
    """Like `fp8_products`, it runs on the current device and stream."""
    cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle()
    m, n, k = block.rows, block.columns, block.terms
    alpha, beta = np.array(1, np.int32), np.array(continues, np.int32)
    before = cublas.getPointerMode(handle)
    cublas.setPointerMode(handle, _POINTER_MODE_HOST)
    try:
        cublas.gemmStridedBatchedEx(
            *(handle, _OP_T, _OP_N, n, m, k, alpha.ctypes.data),
            *(b.data.ptr, _R_8I, k, n * k),
            *(a.data.ptr, _R_8I, k, m * k),
            *(beta.ctypes.data, sums.data.ptr, _R_32I, n, m * n),
            *(block.planes * block.matrices, _COMPUTE_32I, _GEMM_DEFAULT),
        )
    finally:
        cublas.setPointerMode(handle, before)


def fp8_products(block: Block, a: Buffer, b: Buffer, sums: Buffer, continues: bool) -> None:
    try:
        _fp8_products(block, a, b, sums, continues)
    except OSError as error:
        raise DeviceError(first_error(error)) from None


@_statuses()
def _fp8_products(block: Block, a: Buffer, b: Buffer, sums: Buffer, continues: bool) -> None:
    handle, stream = cupy.cuda.get_cublas_handle(), cupy.cuda.get_current_stream()
    workspace, count = cupy.empty(_LT_WORKSPACE, np.uint8), block.planes * block.matrices
    cublaslt.multiply_fp8(
        cublaslt.Context(version(), handle, stream.ptr, workspace.data.ptr, _LT_WORKSPACE),
        cublaslt.Matrices(b.data.ptr, count, block.terms, block.columns),
        cublaslt.Matrices(a.data.ptr, count, block.terms, block.rows),
        cublaslt.Matrices(sums.data.ptr, count, block.columns, block.rows),
        beta=continues,
    )
