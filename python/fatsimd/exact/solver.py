"""Linear systems: elimination in float64, then refinement with exact residuals."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fatsimd._errors import ArgumentError, Error
from fatsimd.exact.base.bilinear import as_complex
from fatsimd.exact.base.execution import run_into
from fatsimd.exact.base.operands import Array, broadcast_batches, converted, float_type, operand
from fatsimd.exact.gemv import real_gemv

_CONVERGED = 2.0**-64  # a correction this much below a value no longer moves its last bit
_FLOOR = 2.0**-100  # about the precision of a solution that is held as two floats
_PROGRESS = 0.75  # each correction must be smaller than this share of the one before
_NO_EXPONENT = -(1 << 20)  # used as the exponent of a zero


class ConvergenceError(Error, np.linalg.LinAlgError):
    """The matrix is singular, or too near it for refinement from float64."""


def solve(a: ArrayLike, b: ArrayLike, *, threads: int | None = None) -> Array:
    """As numpy.linalg.solve, but right to the last bit or so. Else it raises ConvergenceError."""
    matrices, given = operand("a", a), operand("b", b)
    sides = given[:, None] if given.ndim == 1 else given
    shapes = f"a and b have the shapes {matrices.shape} and {given.shape}"
    if matrices.ndim < 2 or sides.ndim < 2 or not matrices.shape[-2] == matrices.shape[-1] == sides.shape[-2]:
        raise ArgumentError(f"{shapes}; they must be [..., n, n], and [n] or [..., n, k]")
    batch = broadcast_batches(shapes, matrices.shape[:-2], sides.shape[:-2])
    dtype, (n, k) = float_type(matrices, sides), sides.shape[-2:]

    def stacked(name: str, array: Array) -> Array:
        array = converted(name, array, np.result_type(dtype, np.float64))
        if not np.isfinite(array).all():
            raise ArgumentError(f"{name} holds Inf or NaN, so the system has no solution to refine")
        return np.broadcast_to(array, batch + array.shape[-2:]).reshape(math.prod(batch), *array.shape[-2:])

    matrices, sides = stacked("a", matrices), stacked("b", sides)
    with np.errstate(all="ignore"):
        if dtype.kind == "c":
            real = np.block([[matrices.real, -matrices.imag], [matrices.imag, matrices.real]])
            parts = _solve_real(real, np.concatenate([sides.real, sides.imag], axis=1), threads)
            x = as_complex(parts[:, :n], parts[:, n:])
        else:
            x = _solve_real(matrices, sides, threads)
        return x.astype(dtype, order="C").reshape(*batch, *((n,) if given.ndim == 1 else (n, k)))


def _solve_real(a: Array, b: Array, threads: int | None) -> Array:
    """First equilibrates: powers of two bring the largest entry of each row, column and side near 1."""
    if not b.size:
        return b
    exponents = _exponents(a)
    rows = _largest(exponents, 2)
    columns = _largest(exponents - rows, 1)
    sides = _largest(_exponents(b) - rows, 1)
    x = _refine(np.ldexp(a, -rows - columns), np.ldexp(b, -rows - sides).swapaxes(1, 2), threads)
    return np.asarray(np.ldexp(x, sides.swapaxes(1, 2) - columns).swapaxes(1, 2))


def _exponents(x: Array) -> Array:
    return np.where(x == 0, _NO_EXPONENT, np.frexp(x)[1])


def _largest(exponents: Array, axis: int) -> Array:
    largest = exponents.max(axis, keepdims=True)
    return np.where(largest < _NO_EXPONENT // 2, 0, largest)


def _refine(a: Array, b: Array, threads: int | None) -> Array:
    """b and the result are [problems, k, n]. A solution is held as the sum of a high and a low float."""
    problems, _, n = b.shape
    factors = np.empty((problems, n * n + n))
    run_into("lu_factor", factors, a.swapaxes(1, 2).reshape(problems, n * n), threads=threads, shape=(n,))
    if not factors[:, : n * n : n + 1].all():
        raise ConvergenceError("a is singular in float64: elimination finds a column without a pivot")

    # Refinement can converge for a singular matrix if b happens to lie in its range. An extra, pseudo-random
    # right-hand side does not, and so exposes it.
    probe = np.sqrt(np.arange(2, n + 2) * math.pi) * 1024 % 1 - 0.5
    b = np.concatenate([b, np.broadcast_to(probe, (problems, 1, n))], axis=1)
    doubled, residual = np.concatenate([a, a], axis=2), b
    high, low, step = np.zeros(b.shape), np.zeros(b.shape), np.empty(b.shape)
    active, before = np.ones((*b.shape[:2], 1), bool), np.inf
    while True:
        flat = step.reshape(problems, -1), factors, residual.reshape(problems, -1)
        run_into("lu_solve", *flat, threads=threads, shape=(n, b.shape[1]))
        step[~active[..., 0]] = 0
        high, error = _two_sum(high, step)
        high, low = _two_sum(high, low + error)

        change, size = (abs(each).max(axis=2, keepdims=True) for each in (step, high))
        unconverged = abs(step) > _CONVERGED * abs(high)
        stalled = ~(change < _PROGRESS * before) | ~np.isfinite(size)
        if (active & stalled & ~(change < _CONVERGED * size)).any():
            raise ConvergenceError(
                "the refinement does not converge: a is singular, or its condition number is beyond about "
                "1e16; regularize it, or solve in higher precision"
            )
        done = stalled | (change <= _FLOOR * size) | ~unconverged.any(axis=2, keepdims=True)
        # An entry that is still as small as the corrections is converging to an exact 0.
        high[done & unconverged & (abs(high) <= 4 * change)] = 0
        active, before = active & ~done, change
        if not active.any():
            return high[:, :-1]
        residual = real_gemv(doubled, -np.concatenate([high, low], axis=2), addends=b, threads=threads)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's TwoSum: the rounded sum, and its error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)
