"""Runs one of the library's exact operations on arrays."""

import functools
from typing import Any

import numpy as np

from fatsimd import _native
from fatsimd.core.checks import thread_count
from fatsimd.exact.base.operands import Array, dense_rows
from fatsimd.exact.base.receipts import record
from fatsimd.tuning import first_use


def rounding_of(dtype: np.dtype[Any]) -> str:
    """The name that fatsimd_op has for rounding to this type, or to the parts of a complex one."""
    return "f32" if dtype.char in "fF" else "f64"


def run(name: str, count: int, *inputs: Array, rounding: str, threads: int | None, **fields: Any) -> Array:
    """Returns `count` rounded results for each problem. A double-double takes two values."""
    columns = 2 * count if rounding == "double-double" else count
    out = np.empty((len(inputs[0]), columns), np.float32 if rounding == "f32" else np.float64)
    run_into(name, out, *inputs, threads=threads, rounding=rounding, **fields)
    return out


def run_into(name: str, out: Array, *inputs: Array, threads: int | None, **fields: Any) -> None:
    """Each array is [problems, values], and `out` is dense. `fields` are those of fatsimd_op."""
    _check_at_first_use(name, _native.isa())
    arrays = [out, *map(dense_rows, inputs)]
    plan = _native.Plan(len(out))
    buffers = [_native.Operand(plan.external(array.shape[1] * array.itemsize)) for array in arrays]
    plan.add(name, buffers[0], buffers[1:], **fields)
    started = _native.Run(plan, thread_count(threads))
    for buffer, array in zip(buffers, arrays, strict=True):
        started.bind(buffer.buffer, array)
    started.execute(len(out))
    record(started)


@functools.cache
def _check_at_first_use(name: str, widest: str) -> None:
    """`widest` is only part of the cache's key, so that a kill switch makes the check run again."""
    first_use.check([name])
