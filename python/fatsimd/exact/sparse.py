"""Products of CSR matrices. SciPy's classes are read by their attributes, so SciPy is not needed."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fatsimd._errors import ArgumentError, UnsupportedError
from fatsimd.exact.base.bilinear import as_factors, as_pairs, integer_product
from fatsimd.exact.base.execution import rounding_of, run
from fatsimd.exact.base.operands import Array, converted, float_type, is_integer, operand


def spmv(csr: Any, x: ArrayLike, *, threads: int | None = None) -> Array:
    """As `csr @ x` for a vector, but each result is rounded once. Integers never wrap."""
    vector = operand("x", x)
    if vector.ndim != 1:
        raise ArgumentError(
            f"x has the shape {vector.shape}; it must be a vector (exact.spmm takes a matrix)"
        )
    return spmm(csr, vector[:, None], threads=threads)[:, 0]


def spmm(csr: Any, x: ArrayLike, *, threads: int | None = None) -> Array:
    """As `csr @ x` for a dense matrix, but each result is rounded once. Integers never wrap."""
    values, indices, starts = _arrays_of(csr)
    dense = operand("x", x)
    if dense.ndim != 2 or len(dense) != csr.shape[1]:
        raise ArgumentError(f"x has the shape {dense.shape}; it must be a matrix of {csr.shape[1]} rows")
    if is_integer(values, dense):
        longest = int(np.diff(starts).clip(0, len(values)).max(initial=0))
        return integer_product(
            lambda a, b: _real(a, indices, starts, b, "f64", threads), values, dense, longest
        )
    dtype = float_type(values, dense)
    rounding, (k, v) = rounding_of(dtype), dense.shape
    if values.dtype.kind == "c":
        # Each stored value becomes two real ones, and each row of x two rows. A product with no columns first
        # has the library check the indices, since doubling could wrap a bad one into range.
        _real(np.empty(len(values)), indices, starts, np.empty((k, 0)), rounding, threads)
        indices = (2 * indices.astype(np.int64)[:, None] + [0, 1]).ravel()
        starts = 2 * starts.astype(np.int64)
        values = as_pairs(converted("the matrix", values, np.complex128))
        factors = as_factors(converted("x", dense, np.complex128).T)
        dense = factors.reshape(2 * v, 2 * k).T
    else:
        values = converted("the matrix", values, np.float64)
        dense = converted("x", dense, np.result_type(dtype, np.float64))
        dense = as_pairs(dense) if dtype.kind == "c" else dense
    return _real(values, indices, starts, dense, rounding, threads).view(dtype)


def _arrays_of(csr: Any) -> tuple[Array, Array, Array]:
    """Its data, indices and indptr. Only their types and shapes are checked; the library checks the rest."""
    if getattr(csr, "format", None) != "csr" or len(csr.shape) != 2:
        raise UnsupportedError(
            f"the matrix is of type {type(csr).__name__}; it must be a two-dimensional CSR matrix, "
            "as scipy.sparse.csr_array makes"
        )
    values, indices, starts = (
        operand(f"the matrix's {name}", getattr(csr, name)) for name in ("data", "indices", "indptr")
    )
    if values.ndim != 1 or indices.shape != values.shape or starts.shape != (csr.shape[0] + 1,):
        raise ArgumentError(
            f"the matrix of {csr.shape[0]} rows is damaged: its data, indices and indptr have the shapes "
            f"{values.shape}, {indices.shape} and {starts.shape}"
        )
    if not {indices.dtype.kind, starts.dtype.kind} <= {"i", "u"}:
        raise ArgumentError(
            f"the matrix's indices and indptr are {indices.dtype} and {starts.dtype}, not integers"
        )
    index = np.int32 if indices.dtype == starts.dtype == np.int32 else np.int64
    used = slice(max(int(starts[-1]), 0))  # SciPy's arrays may have unused room at the end
    return values[used], indices[used].astype(index, copy=False), starts.astype(index, copy=False)


def _real(
    values: Array, indices: Array, starts: Array, x: Array, rounding: str, threads: int | None
) -> Array:
    m, (k, v) = len(starts) - 1, x.shape
    inputs = (each.reshape(1, each.size) for each in (values, indices, starts, x))
    fields: dict[str, Any] = {"shape": (m, k, v, len(values)), "format": f"i{8 * indices.itemsize}"}
    return run("exact_spmm", m * v, *inputs, threads=threads, rounding=rounding, **fields).reshape(m, v)
