"""Stand-ins for the calls of cuBLAS and cuBLASLt that fatsimd makes, with their column-major layouts and the
demands of their tensor-core kernels. The numbers are those of NVIDIA's headers."""

import ctypes
from types import SimpleNamespace

import ml_dtypes
import numpy as np

HANDLE = 0x7F00_0000_0001
TYPES = {0: np.float32, 3: np.int8, 10: np.int32, 28: ml_dtypes.float8_e4m3fn}


class CUBLASError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"the status {status}")
        self.status = status


def _matrices(address, element, rows, columns, leading, stride, count):
    size = np.dtype(TYPES[element]).itemsize
    assert leading >= rows and not any(x % 16 for x in (address, rows, columns, leading, stride))
    memory = (ctypes.c_char * (size * ((count - 1) * stride + columns * leading))).from_address(address)
    strides = stride * size, size, leading * size
    return np.ndarray((count, rows, columns), TYPES[element], memory, 0, strides)


def _multiply(a, b, c, alpha, beta, through=None):
    sums = alpha * (a.astype(float).swapaxes(1, 2) @ b.astype(float)) + (beta * c if beta else 0)
    c[...] = sums.astype(np.int64) if c.dtype == np.int32 else through(sums)


def bindings(current_stream):
    """cupy.cuda.cublas. A user has left the handle's scalars on the device."""
    modes = {HANDLE: 1}

    def gemm(handle, trans_a, trans_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        assert (modes[handle], trans_a, trans_b, a[1], b[1], c[1], compute, algorithm) == (
            0,
            1,
            0,
            3,
            3,
            10,
            72,
            -1,
        )
        arrays = [
            _matrices(*x[:2], *shape, *x[2:], count) for x, shape in ((a, (k, m)), (b, (k, n)), (c, (m, n)))
        ]
        scalars = [ctypes.c_int32.from_address(address).value for address in (alpha, beta)]
        current_stream().add(lambda: _multiply(*arrays, *scalars))

    return SimpleNamespace(
        CUBLASError=CUBLASError,
        gemmStridedBatchedEx=gemm,
        getPointerMode=modes.__getitem__,
        setPointerMode=modes.__setitem__,
        getVersion=lambda handle: 120901,
    )


class Lt:
    """libcublasLt as ctypes calls it. Its sums pass `through` a function, such as a narrow accumulator."""

    def __init__(self, streams, through=np.float32):
        self.streams, self.through, self.live = streams, through, {}

    def _create(self, made, *args):
        made.contents.value = max(self.live, default=0) + 1
        self.live[made.contents.value] = {"args": [getattr(arg, "value", arg) for arg in args]}

    def _set(self, descriptor, key, value, size):
        assert size.value == {3: 4, 5: 4, 6: 8, 25: 1}[key]
        self.live[descriptor.value][key] = value.contents.value

    def _destroy(self, descriptor):
        del self.live[descriptor.value]

    cublasLtMatmulDescCreate = cublasLtMatrixLayoutCreate = _create
    cublasLtMatmulDescSetAttribute = cublasLtMatrixLayoutSetAttribute = _set
    cublasLtMatmulDescDestroy = cublasLtMatrixLayoutDestroy = _destroy

    def cublasLtMatmul(self, handle, options, alpha, *rest):
        a, b, beta, c, d, (_, _, _, stream) = rest[:2], rest[2:4], rest[4], rest[5:7], rest[7:9], rest[9:]
        assert (
            handle.value == HANDLE and self.live[options.value] == {"args": [68, 0], 3: 1, 25: 0} and c == d
        )
        layouts = [(address.value, self.live[layout.value]) for address, layout in (a, b, d)]
        arrays = [_matrices(address, *layout["args"], layout[6], layout[5]) for address, layout in layouts]
        scalars = alpha.contents.value, beta.contents.value
        self.streams[stream.value].add(lambda: _multiply(*arrays, *scalars, self.through))
