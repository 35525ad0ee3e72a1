"""Converts stored rows between formats, on any Python buffers."""

from typing import Any

from fatsimd import _native
from fatsimd.core.planner import Operation, Storage, Value, make_plan, scratch

_WEIGHTS_AT_ONCE = 1 << 20


def rows_at_once(columns: int) -> int:
    """Bounds the scratch memory, and Ctrl-C's wait: the slowest format takes about 30 ns for a weight."""
    return _WEIGHTS_AT_ONCE // columns + 1


def convert(data: Any, source: str, target: str, rows: int, columns: int, threads: int = 0) -> bytearray:
    """`data` is `rows` contiguous rows in the format `source`. Returns them in the format `target`."""
    before, after = (_native.row_bytes(format, columns) for format in (source, target))
    result = bytearray(rows * after)
    if not result:
        return result
    stored, wanted = (Value(Storage("external", nbytes), 0, 0) for nbytes in (before, after))
    floats = wanted if target == "f32" else scratch(columns)
    operations = [Operation("dequantize", floats, (stored,), {"format": source, "width": columns})]
    if target != "f32":
        operations.append(Operation("quantize", wanted, (floats,), {"format": target, "width": columns}))
    batch = min(rows, rows_at_once(columns))
    program = make_plan(operations, batch)
    run = program.start(threads, {})
    for first in range(0, rows, batch):
        program.bind(run, stored, memoryview(data).cast("B")[first * before :])
        program.bind(run, wanted, memoryview(result)[first * after :])
        run.execute(min(batch, rows - first))
    return result
