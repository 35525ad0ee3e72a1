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
from fatsimd.core.synthetic import attention_layer, filled_matrix, isolated_on
from fatsimd.tuning.ab_test import ABTest, Criteria
from fatsimd.tuning.settings import Shape

_MIN_PAIRS, _MAX_PAIRS = 4, 20
_COLUMNS = 1024
_STREAMED_MATRIX_BYTES, _MAX_STREAMED_BYTES = 2 << 20, 128 << 20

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
    if name == "matmul":
        work, cache = _product(format, size), None
    else:
        _, work, cache = attention_layer(format, size, heads=8, kv_heads=2, head_size=64)
    repeats = 16 if rows == 1 else 1  # otherwise the call from Python would be much of the time
    runs = [isolated_on(isa, [work] * repeats, range(size - rows, size), cache) for isa in isas]
    return [functools.partial(run.execute, rows) for run in runs]


def streaming_benchmarks(operation: str, isas: tuple[str, ...]) -> list[Call]:
    """Products of one row. Each run takes the next of many matrices, which together are twice the size of
    the last-level cache, within a limit. Making them takes several times as long as the whole test."""
    format = operation.partition(".")[2]
    size = _STREAMED_MATRIX_BYTES // _native.row_bytes(format, _COLUMNS) // 64 * 64
    total = min(2 * (_native.info()["cpu"]["caches"]["l3"]["value"] or 16 << 20), _MAX_STREAMED_BYTES)
    products = [_product(format, size) for _ in range(total // _STREAMED_MATRIX_BYTES + 1)]
    runs = [{isa: isolated_on(isa, [work], range(1), None) for isa in isas} for work in products]
    turns = itertools.cycle(runs)
    return [functools.partial(lambda isa: next(turns)[isa].execute(1), isa) for isa in isas]


def _product(format: str, size: int) -> Operation:
    matrix = filled_matrix(format, size, _COLUMNS)
    return Operation("matmul", external(size), (external(_COLUMNS),), {"matrix": matrix})
