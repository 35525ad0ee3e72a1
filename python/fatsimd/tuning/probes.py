"""Races two variants of a product or of attention for some milliseconds, on made-up operands."""

import functools
import time
from array import array
from collections.abc import Callable
from typing import Any

from fatsimd import _native
from fatsimd.core.planner import WORD, Operation, Value, external, make_plan
from fatsimd.core.statistics import Interval, ratio_interval
from fatsimd.core.synthetic import noise, stored_row
from fatsimd.tuning.settings import Shape

_LEAST_PAIRS, _MOST_PAIRS = 4, 20
_CONFIDENCE = 0.99
_COLUMNS = 1024
_HEADS, _KV_HEADS, _HEAD_SIZE = 8, 2, 64

Runner = Callable[[], None]
timer = time.perf_counter


def slowdown(operation: str, isa: str, rival: str, shape: Shape, limit: float) -> Interval:
    """The time of `isa` over that of `rival`. It only ends early in favour of `isa`, so a verdict
    of over `limit` is always one test on all the pairs."""
    runs = runners(operation, (isa, rival), shape)
    seconds: tuple[list[float], list[float]] = ([], [])
    for pair in range(1, _MOST_PAIRS + 1):
        for side in (0, 1) if pair % 2 else (1, 0):
            # The first run wakes wide units up, and any may be preempted.
            seconds[side].append(min(_time(runs[side]) for _ in range(3)))
        if pair >= _LEAST_PAIRS and ratio_interval(*seconds, _CONFIDENCE).high < limit:
            break
    return ratio_interval(*seconds, _CONFIDENCE)


def _time(run: Runner) -> float:
    start = timer()
    run()
    return max(timer() - start, 1e-9)


def runners(operation: str, isas: tuple[str, ...], shape: Shape) -> list[Runner]:
    """One for each set, on one thread and the same memory. Each takes about 0.2 ms."""
    name, _, format = operation.partition(".")
    size = 16 if "scalar" in isas else 256  # weight rows, or positions; the reference is that much slower
    rows = 1 if shape == "vector" else 48 if name == "matmul" else 16
    cache = None if name == "matmul" else _filled_cache(format, size)
    work, bindings = _attention(format, size, rows) if cache else _product(format, size, rows)
    repeats = 16 if rows == 1 else 1  # or the call from Python would be much of the time
    found: list[Runner] = []
    for isa in isas:
        program = make_plan([work] * repeats, rows, {work.site: {f"{shape}_isa": isa}})
        run = program.start(1, bindings)
        if cache:
            run.bind_cache(cache)
        found.append(functools.partial(run.execute, rows))
    return found


def _product(format: str, size: int, rows: int) -> tuple[Operation, dict[Value, Any]]:
    matrix = _native.Matrix(format, size, _COLUMNS)
    matrix.fill(0, size, format, stored_row(format, _COLUMNS) * size, 1)
    x, y = external(_COLUMNS), external(size)
    bindings = {x: noise(rows * _COLUMNS), y: bytearray(WORD * rows * size)}
    return Operation("matmul", y, (x,), {"matrix": matrix}), bindings


def _attention(format: str, depth: int, rows: int) -> tuple[Operation, dict[Value, Any]]:
    queries, out = external(_HEADS * _HEAD_SIZE), external(_HEADS * _HEAD_SIZE)
    where = _where(range(depth - rows, depth))
    fields = _layer(format) | {"heads": _HEADS, "value": _HEAD_SIZE**-0.5}
    bindings = {queries: noise(rows * queries.width), out: bytearray(WORD * rows * out.width), **where}
    return Operation("attention", out, (queries, *where), fields), bindings


def _filled_cache(format: str, depth: int) -> _native.Cache:
    cache = _native.Cache(format, 1, depth, [(_KV_HEADS, _HEAD_SIZE)])
    cache.resize(0, depth)
    keys, where = external(_KV_HEADS * _HEAD_SIZE), _where(range(depth))
    program = make_plan([Operation("store", None, (keys, *where, keys), _layer(format))], depth)
    run = program.start(1, {keys: noise(depth * keys.width), **where})
    run.bind_cache(cache)
    run.execute(depth)
    return cache


def _where(positions: range) -> dict[Value, Any]:
    """The rows' positions, then their sequences."""
    return {external(1): array("i", positions), external(1): array("i", [0] * len(positions))}


def _layer(format: str) -> dict[str, Any]:
    return {"format": format, "kv_heads": _KV_HEADS, "head_size": _HEAD_SIZE}
