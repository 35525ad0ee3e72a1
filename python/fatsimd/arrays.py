"""Packed matrices and their products, on NumPy arrays."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from fatsimd import _native
from fatsimd._errors import ArgumentError
from fatsimd.core.checks import thread_count
from fatsimd.core.machine import find_format
from fatsimd.core.planner import Operation, Plan, external, make_plan
from fatsimd.tuning import first_use
from fatsimd.tuning.settings import choices_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

_BATCH = 1536  # rows of x at once, which bounds the scratch memory
_FILL_WEIGHTS = 1 << 21  # packed in one call, so that Ctrl-C is seen in time


class Matrix:
    """Weights [rows, k], packed for the kernels. `quantize` and `from_blocks` make one."""

    def __init__(self, packed: _native.Matrix) -> None:
        self._packed = packed
        self._x, self._y = external(packed.columns), external(packed.rows)
        self._plans: dict[int, Plan] = {}

    @property
    def format(self) -> str:
        return self._packed.format

    @property
    def shape(self) -> tuple[int, int]:
        return self._packed.rows, self._packed.columns

    @property
    def nbytes(self) -> int:
        return self._packed.nbytes

    def __repr__(self) -> str:
        return f"<fatsimd.Matrix {self.format} {list(self.shape)}>"

    def dequantize(self) -> NDArray[np.float32]:
        """The weights that the matrix stands for, as float32 [rows, k]."""
        import numpy as np

        rows, columns = self.shape
        result = np.empty(self.shape, np.float32)
        index, out = external(1), external(columns)
        plan = make_plan([Operation("embed", out, (index,), {"matrix": self._packed})], rows)
        plan.start(0, {index: np.arange(rows, dtype=np.int32), out: result}).execute(rows)
        return result

    def _plan_for(self, rows: int) -> Plan:
        """Plans are kept by capacity, which is `rows` rounded up to a power of two."""
        capacity = min(1 << (rows - 1).bit_length(), _BATCH)
        if capacity not in self._plans:
            operation = Operation("matmul", self._y, (self._x,), {"matrix": self._packed})
            choices = choices_of(_first_use_check(self.format, _native.isa()).tuning([operation]))
            self._plans[capacity] = make_plan([operation], capacity, choices)
        return self._plans[capacity]


@functools.cache
def _first_use_check(format: str, widest: str) -> first_use.FirstUse:
    """Runs once for each format. `widest` is only in the cache's key: if a kill switch changes it, other
    kernels run, and they must be checked too."""
    return first_use.check([f"matmul.{format}"])


def quantize(weights: ArrayLike, format: str) -> Matrix:
    """Packs float32 [rows, k] in a format such as "q4_0". k must be a multiple of the format's block."""
    values = _floats("the weights", weights)
    if values.ndim != 2:
        raise ArgumentError(f"the weights have the shape {values.shape}; they must be [rows, k]")
    return _pack(find_format(format).name, values.shape[1], "f32", values)


def from_blocks(data: ArrayLike, format: str) -> Matrix:
    """Packs uint8 [rows, bytes per row], as a GGUF file stores a tensor of that format."""
    import numpy as np

    found, blocks = find_format(format), _array("the blocks", data)
    if blocks.dtype != np.uint8 or blocks.ndim != 2:
        raise ArgumentError(
            f"the blocks are {blocks.dtype} of shape {blocks.shape}; they must be uint8 [rows, bytes per row]"
        )
    if blocks.shape[1] % found.bytes:
        raise ArgumentError(
            f"a row of {blocks.shape[1]} bytes is not whole {found.name} blocks of {found.bytes} bytes"
        )
    return _pack(found.name, blocks.shape[1] // found.bytes * found.block, found.name, blocks)


def matmul(x: ArrayLike, weights: Matrix, *, threads: int | None = None) -> NDArray[np.float32]:
    """x [..., k] times the transpose of weights [rows, k]: float32 [..., rows]."""
    import numpy as np

    if not isinstance(weights, Matrix):
        raise ArgumentError(
            f"the weights are of type {type(weights).__name__}; pack them with quantize or from_blocks"
        )
    values, count, (rows, columns) = _floats("x", x), thread_count(threads), weights.shape
    if values.shape[-1:] != (columns,):
        raise ArgumentError(f"x has the shape {values.shape}, but the weights' rows have {columns} values")
    result = (np.empty if columns else np.zeros)((*values.shape[:-1], rows), np.float32)
    if result.size and columns:
        inputs, outputs = _rows_in_order(values.reshape(-1, columns)), result.reshape(-1, rows)
        plan = weights._plan_for(len(inputs))
        run = plan.start(count, {})
        for first in range(0, len(inputs), _BATCH):
            plan.bind(run, weights._x, inputs[first:])
            plan.bind(run, weights._y, outputs[first:])
            run.execute(min(_BATCH, len(inputs) - first))
    return result


def _pack(format: str, columns: int, source: str, stored: NDArray[Any]) -> Matrix:
    packed = _native.Matrix(format, len(stored), columns)
    step = 64 * (_FILL_WEIGHTS // (64 * columns + 1) + 1)  # whole multiples of 64 rows, and at least one
    for first in range(0, len(stored), step):
        part = _rows_in_order(stored[first : first + step])
        packed.fill(first, len(part), source, part)
    return Matrix(packed)


def _array(name: str, values: ArrayLike) -> NDArray[Any]:
    import numpy as np

    try:
        return np.asarray(values)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"{name} cannot be made into an array: {error}") from None


def _floats(name: str, values: ArrayLike) -> NDArray[np.float32]:
    array = _array(name, values)
    if array.dtype.kind not in "fiub":
        raise ArgumentError(f"{name} must be real numbers, not {array.dtype}")
    return array.astype("float32", copy=False)


def _rows_in_order(array: NDArray[Any]) -> NDArray[Any]:
    """The array itself if the kernels can stride over its rows, else a copy."""
    between_rows, within = array.strides
    in_order = within == array.itemsize and between_rows >= array.shape[1] * array.itemsize
    return array if in_order else array.copy(order="C")
