"""Sums, dot products and norms."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fatsimd._errors import ArgumentError, UnsupportedError
from fatsimd.exact.base.bilinear import as_complex, as_factors, as_pairs, integer_product, narrowed
from fatsimd.exact.base.execution import rounding_of, run
from fatsimd.exact.base.operands import Array, axes_of, choice, converted, float_type, is_integer, operand

Axis = int | tuple[int, ...] | None
Method = Literal["exact", "kahan"]


def sum(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    method: Method = "exact",
    threads: int | None = None,
) -> Any:
    """As numpy.sum, but rounded once. Integers never wrap. "kahan" is a compensated sum of float32."""
    values = operand("x", x)
    _check_method(method, values)
    rows, shape = _as_rows(values, axis, keepdims)
    name = f"{method}_sum"
    if is_integer(rows):
        total = _integer_sums(rows, threads)
    elif rows.dtype.kind == "c":
        total = as_complex(_reduce(name, threads, rows.real), _reduce(name, threads, rows.imag))
    else:
        total = _reduce(name, threads, rows)
    return total.reshape(shape)[()]


def dot(x: ArrayLike, y: ArrayLike, *, method: Method = "exact", threads: int | None = None) -> Any:
    """As numpy.dot of two vectors, but rounded once. Integers never wrap, and nothing is conjugated."""
    a, b = operand("x", x), operand("y", y)
    if a.ndim != 1 or a.shape != b.shape:
        raise ArgumentError(
            f"x and y have the shapes {a.shape} and {b.shape}; they must be vectors of one length "
            "(exact.matmul takes matrices)"
        )
    _check_method(method, a, b)

    def product(first: Array, second: Array) -> Array:
        return _reduce(f"{method}_dot", threads, first[None], second[None])

    if is_integer(a, b):
        return integer_product(product, a, b, len(a))[0]
    dtype = float_type(a, b)
    a, b = converted("x", a, dtype), converted("y", b, dtype)
    if dtype.kind == "c":
        return as_complex(*(product(as_pairs(a), factors) for factors in as_factors(b)))[0]
    return product(a, b)[0]


def norm(
    x: ArrayLike, ord: Any = None, axis: Axis = None, keepdims: bool = False, *, threads: int | None = None
) -> Any:
    """As numpy.linalg.norm for the Euclidean and Frobenius norms: the exact root, rounded once."""
    values = operand("x", x)
    reduced = len(axes_of(axis, values.ndim))
    if ord is not None and (not np.isscalar(ord) or (ord, reduced) not in ((2, 1), ("fro", 2))):
        raise UnsupportedError(
            f"ord is {ord!r:.60} over {reduced} axes; it must be None, 2 for a vector or 'fro' for a matrix"
        )
    rows, shape = _as_rows(converted("x", values, float_type(values)), axis, keepdims)
    norms = _reduce("exact_norm", threads, as_pairs(rows) if rows.dtype.kind == "c" else rows)
    return norms.reshape(shape)[()]


def _check_method(method: str, *arrays: Array) -> None:
    choice("method", method, ("exact", "kahan"))
    if method == "kahan" and rounding_of(float_type(*arrays)) != "f32":
        types = " and ".join(str(array.dtype) for array in arrays)
        raise UnsupportedError(f"the method 'kahan' is for float32 and complex64, not {types}; leave it out")


def _as_rows(values: Array, axis: Axis, keepdims: bool) -> tuple[Array, list[int]]:
    """[results, terms], and the results' shape. The terms are in C order, which Kahan's sum depends on."""
    axes = sorted(axes_of(axis, values.ndim))
    kept = [each for each in range(values.ndim) if each not in axes]
    sizes = (math.prod(values.shape[each] for each in some) for some in (kept, axes))
    shape = [
        size if each in kept else 1 for each, size in enumerate(values.shape) if keepdims or each in kept
    ]
    return values.transpose(kept + axes).reshape(*sizes), shape


def _reduce(name: str, threads: int | None, *rows: Array) -> Array:
    format, native = rounding_of(rows[0].dtype), rows[0].dtype.newbyteorder("=")
    inputs = (each.astype(native, copy=False) for each in rows)
    out = run(name, 1, *inputs, threads=threads, shape=rows[0].shape[1:], format=format, rounding=format)
    return out[:, 0]


def _integer_sums(rows: Array, threads: int | None) -> Array:
    if rows.dtype == object:
        return narrowed(rows.sum(axis=1))
    one = np.ones(1, np.int64)
    return integer_product(lambda x, _: _reduce("exact_sum", threads, x), rows, one, rows.shape[1])
