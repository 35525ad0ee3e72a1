"""Compares two variants of a product or of attention for some milliseconds, on synthetic operands."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable

from fatsimd import _native
from fatsimd._errors import OutOfMemoryError
from fatsimd.core.planner import Operation, external
from fatsimd.core.statistics import Interval
from fatsimd.core.synthetic import isolated, stored_row
from fatsimd.tuning.ab_test import ABTest, Criteria
from fatsimd.tuning.settings import Shape

_MIN_PAIRS, _MAX_PAIRS = 4, 20
_COLUMNS = 1024
_STREAMED_MATRIX_BYTES, _MAX_STREAMED_BYTES = 2 << 20, 128 << 20
_HEADS, _KV_HEADS, _HEAD_SIZE = 8, 2, 64

Call = Callable[[], None]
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


def _compare(runs: list[Call], limit: float) -> Interval:
    baseline, candidate = runs
    test = ABTest(Criteria(_MIN_PAIRS, _MAX_PAIRS, limit))
    result = test.run(lambda: _sample(baseline), lambda: _sample(candidate))
    assert result  # it has no deadline
    return result.speedup


def _sample(run: Call) -> float:
    """The best of three runs: the first has to wake the wide vector units up, and any may be preempted."""
    seconds = []
    for _ in range(3):
        start = timer()
        run()
        seconds.append(timer() - start)
    return min(seconds)


def benchmarks(operation: str, isas: tuple[str, ...], shape: Shape) -> list[Call]:
    """One for each instruction set, on one thread and the same weights or cache. Each takes about 0.2 ms."""
    name, _, format = operation.partition(".")
    size = 16 if "scalar" in isas else 256  # weight rows, or positions; the reference is that much slower
    rows = 1 if shape == "vector" else 48 if name == "matmul" else 16
    work, cache = (_product(format, size), None) if name == "matmul" else _attention(format, size)
    repeats = 16 if rows == 1 else 1  # otherwise the call from Python would be much of the time
    return [_prepared([work] * repeats, isa, range(size - rows, size), cache) for isa in isas]


def streaming_benchmarks(operation: str, isas: tuple[str, ...]) -> list[Call]:
    """Products of one row. Each run takes the next of many matrices, which together are twice the size of
    the last-level cache, within a limit. Making them takes several times as long as the whole test."""
    format = operation.partition(".")[2]
    size = _STREAMED_MATRIX_BYTES // _native.row_bytes(format, _COLUMNS) // 64 * 64
    total = min(2 * (_native.info()["cpu"]["caches"]["l3"]["value"] or 16 << 20), _MAX_STREAMED_BYTES)
    products = [_product(format, size) for _ in range(total // _STREAMED_MATRIX_BYTES + 1)]
    runs = itertools.cycle(
        [{isa: _prepared([work], isa, range(1), None) for isa in isas} for work in products]
    )
    return [functools.partial(lambda isa: next(runs)[isa](), isa) for isa in isas]


def _prepared(work: list[Operation], isa: str, positions: range, cache: _native.Cache | None) -> Call:
    choices = {work[0].site: {"vector_isa": isa, "tile_isa": isa}}
    run, _ = isolated(work, choices, (positions, [0] * len(positions)), cache, 1)
    return functools.partial(run.execute, len(positions))


def _product(format: str, size: int) -> Operation:
    matrix = _native.Matrix(format, size, _COLUMNS)
    matrix.fill(0, size, format, stored_row(format, _COLUMNS) * size, 1)
    return Operation("matmul", external(size), (external(_COLUMNS),), {"matrix": matrix})


def _attention(format: str, depth: int) -> tuple[Operation, _native.Cache]:
    """Attention, and a KV cache that is filled to that depth."""
    cache = _native.Cache(format, 1, depth, [(_KV_HEADS, _HEAD_SIZE)])
    cache.resize(0, depth)
    keys, queries, index = external(_KV_HEADS * _HEAD_SIZE), external(_HEADS * _HEAD_SIZE), external(1)
    layer = {"format": format, "kv_heads": _KV_HEADS, "head_size": _HEAD_SIZE}
    store = Operation("store", None, (keys, index, index, keys), layer)
    isolated([store], {}, (range(depth), [0] * depth), cache, 1)[0].execute(depth)
    fields = layer | {"heads": _HEADS, "value": _HEAD_SIZE**-0.5}
    return Operation("attention", queries, (queries, index, index), fields), cache
