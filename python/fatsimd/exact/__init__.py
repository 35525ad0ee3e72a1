"""Linear algebra whose every result is the exact one, rounded once, and so the same on every machine."""

from fatsimd.exact.base.receipts import receipt
from fatsimd.exact.fourier import fft, ifft
from fatsimd.exact.gemv import gemv
from fatsimd.exact.matmul import matmul
from fatsimd.exact.solver import ConvergenceError, solve
from fatsimd.exact.sparse import spmm, spmv
from fatsimd.exact.stencils import convolve, stencil
from fatsimd.exact.sums import dot, norm, sum

__all__ = [
    "ConvergenceError",
    "convolve",
    "dot",
    "fft",
    "gemv",
    "ifft",
    "matmul",
    "norm",
    "receipt",
    "solve",
    "spmm",
    "spmv",
    "stencil",
    "sum",
]
