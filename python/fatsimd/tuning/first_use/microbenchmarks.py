"""Compares two variants of a product or of attention for some milliseconds, on synthetic operands."""

import contextlib
import functools
import itertools
import time
from array import array
from collections.abc import Callable
from typing import Any

from fatsimd import _native
from fatsimd._errors import OutOfMemoryError
from fatsimd.core.planner import WORD, Operation, Value, external, make_plan
from fatsimd.core.statistics import Interval
from fatsimd.core.synthetic import noise, stored_row
from fatsimd.tuning.ab_test import ABTest, Criteria
from fatsimd.tuning.settings import Shape

_MIN_PAIRS, _MAX_PAIRS = 4, 20
_COLUMNS = 1024
_STREAMED_MATRIX_BYTES, _MAX_STREAMED_BYTES = 2 << 20, 128 << 20
_HEADS, _KV_HEADS, _HEAD_SIZE = 8, 2, 64

timer = time.perf_counter


def slowdown(operation: str, isa: str, rival: str, shape: Shape, limit: float) -> Interval:
    """The time of `isa` over that of `rival`. The test ends early once that is clearly within `limit`."""
    ratio = _compare(benchmarks(operation, (isa, rival), shape), limit)
    # In a model, a product of one row reads its weights from memory. A kernel that is built for that can be
    # the slower one on cached weights, so a test on those is only a quick way to clear it.
    if ratio.low > limit and shape == "vector" and operation.startswith("matmul.") and rival != "scalar":
        with contextlib.suppress(OutOfMemoryError):
            return _compare(streaming_benchmarks(operation, (isa, rival)), limit)
    return ratio


def _compare(runs: list[Callable[[], None]], limit: float) -> Interval:
    baseline, candidate = runs
    test = ABTest(Criteria(_MIN_PAIRS, _MAX_PAIRS, limit))
    result = test.run(lambda: _sample(baseline), lambda: _sample(candidate))
    assert result  # it has no deadline
    return result.speedup


def _sample(run: Callable[[], None]) -> float:
    """The best of three runs: the first has to wake the wide vector units up, and any may be preempted."""
    seconds = []
    for _ in range(3):
        start = timer()
        run()
        seconds.append(timer() - start)
    return min(seconds)


def benchmarks(operation: str, isas: tuple[str, ...], shape: Shape) -> list[Callable[[], None]]:
    """One for each instruction set, on one thread and the same memory. Each takes about 0.2 ms."""
    name, _, format = operation.partition(".")
    size = 16 if "scalar" in isas else 256  # weight rows, or positions; the reference is that much slower
    rows = 1 if shape == "vector" else 48 if name == "matmul" else 16
    cache = None if name == "matmul" else _filled_cache(format, size)
    work, bindings = _attention(format, size, rows) if cache else _product(format, size, rows)
    repeats = 16 if rows == 1 else 1  # otherwise the call from Python would be much of the time
    runs: list[Callable[[], None]] = []
    for isa in isas:
        plan = make_plan([work] * repeats, rows, {work.site: {f"{shape}_isa": isa}})
        run = plan.start(1, bindings)
        if cache:
            run.bind_cache(cache)
        runs.append(functools.partial(run.execute, rows))
    return runs


def streaming_benchmarks(operation: str, isas: tuple[str, ...]) -> list[Callable[[], None]]:
    """Products of one row. Each run takes the next of many matrices, which together are twice the size of
    the last-level cache, within a limit. Making them takes several times as long as the whole test."""
    format = operation.partition(".")[2]
    size = _STREAMED_MATRIX_BYTES // _native.row_bytes(format, _COLUMNS) // 64 * 64
    total = min(2 * (_native.info()["cpu"]["caches"]["l3"]["value"] or 16 << 20), _MAX_STREAMED_BYTES)
    products = [_product(format, size, 1) for _ in range(total // _STREAMED_MATRIX_BYTES + 1)]
    runs = [
        {isa: make_plan([work], 1, {work.site: {"vector_isa": isa}}).start(1, bindings) for isa in isas}
        for work, bindings in products
    ]
    next_runs = itertools.cycle(runs).__next__

    def execute(isa: str) -> None:
        next_runs()[isa].execute(1)

    return [functools.partial(execute, isa) for isa in isas]


def _product(format: str, size: int, rows: int) -> tuple[Operation, dict[Value, Any]]:
    matrix = _native.Matrix(format, size, _COLUMNS)
    matrix.fill(0, size, format, stored_row(format, _COLUMNS) * size, 1)
    x, y = external(_COLUMNS), external(size)
    bindings = {x: noise(rows * _COLUMNS), y: bytearray(WORD * rows * size)}
    return Operation("matmul", y, (x,), {"matrix": matrix}), bindings


def _attention(format: str, depth: int, rows: int) -> tuple[Operation, dict[Value, Any]]:
    queries, out = external(_HEADS * _HEAD_SIZE), external(_HEADS * _HEAD_SIZE)
    places = _places(range(depth - rows, depth))
    fields = _layer(format) | {"heads": _HEADS, "value": _HEAD_SIZE**-0.5}
    bindings = {queries: noise(rows * queries.width), out: bytearray(WORD * rows * out.width), **places}
    return Operation("attention", out, (queries, *places), fields), bindings


def _filled_cache(format: str, depth: int) -> _native.Cache:
    cache = _native.Cache(format, 1, depth, [(_KV_HEADS, _HEAD_SIZE)])
    cache.resize(0, depth)
    keys, places = external(_KV_HEADS * _HEAD_SIZE), _places(range(depth))
    plan = make_plan([Operation("store", None, (keys, *places, keys), _layer(format))], depth)
    run = plan.start(1, {keys: noise(depth * keys.width), **places})
    run.bind_cache(cache)
    run.execute(depth)
    return cache


def _places(positions: range) -> dict[Value, Any]:
    """Two inputs with their data: the rows' positions, and their sequences."""
    return {external(1): array("i", positions), external(1): array("i", [0] * len(positions))}


def _layer(format: str) -> dict[str, Any]:
    return {"format": format, "kv_heads": _KV_HEADS, "head_size": _HEAD_SIZE}
