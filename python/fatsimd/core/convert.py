"""Converts stored rows between formats, on any Python buffers."""

from typing import Any

from fatsimd import _native
from fatsimd.core.planner import Operation, Storage, Value, make_plan, scratch

_WEIGHTS_AT_ONCE = 1 << 20


def rows_at_once(columns: int) -> int:
    """The rows to convert in one call. This bounds the scratch memory, and the time until Ctrl-C is seen:
    the slowest format takes about 30 ns for a weight."""
    return _WEIGHTS_AT_ONCE // columns + 1


def convert(data: Any, source: str, target: str, rows: int, columns: int, threads: int = 0) -> bytearray:
    """`data` is `rows` contiguous rows in the format `source`. Returns them in the format `target`."""
    source_bytes, target_bytes = _native.row_bytes(source, columns), _native.row_bytes(target, columns)
    result = bytearray(rows * target_bytes)
    if not result:
        return result
    stored, wanted = (Value(Storage("external", nbytes), 0, 0) for nbytes in (source_bytes, target_bytes))
    floats = wanted if target == "f32" else scratch(columns)
    operations = [Operation("dequantize", floats, (stored,), {"format": source, "width": columns})]
    if target != "f32":
        operations.append(Operation("quantize", wanted, (floats,), {"format": target, "width": columns}))
    batch = min(rows, rows_at_once(columns))
    plan = make_plan(operations, batch)
    run = plan.start(threads, {})
    for first in range(0, rows, batch):
        plan.bind(run, stored, memoryview(data).cast("B")[first * source_bytes :])
        plan.bind(run, wanted, memoryview(result)[first * target_bytes :])
        run.execute(min(batch, rows - first))
    return result
