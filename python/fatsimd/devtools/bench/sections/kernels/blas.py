"""A float32 product through `fatsimd.matmul`, beside NumPy's.

A BLAS's threads spin after a call. So each of NumPy's samples is taken in a process of its own, which has
ended before fatsimd's sample begins.
"""

import functools
from collections.abc import Iterator
from typing import Any

from fatsimd.arrays import matmul, quantize
from fatsimd.core.statistics import percentile
from fatsimd.devtools.bench.markdown import ratio_cell, samples_cell, table
from fatsimd.devtools.bench.report import Record, paired_ratio
from fatsimd.devtools.bench.timing import Call, in_subprocess, interleave, seconds_of

SIZE = 1024
_CALLS = 9  # in one sample


def measure(threads: int, repetitions: int) -> Record:
    x, weights = _operands(SIZE)
    product = functools.partial(matmul, x, quantize(weights, "f32"), threads=threads)
    samplers = {
        "blas_seconds": lambda: in_subprocess("NumPy's product", _sample_numpy, threads, SIZE),
        "seconds": lambda: _sample(product),
    }
    return {"threads": threads, "size": SIZE, "blas": blas_name(), **interleave(samplers, repetitions)}


def blas_name() -> str:
    import numpy as np

    built = getattr(np.__config__, "CONFIG", {}).get("Build Dependencies", {}).get("blas", {})
    library = f"{built.get('name', 'BLAS')} {built.get('version', '')}".strip()
    return f"{library} (NumPy {np.__version__})"


def _operands(size: int) -> Any:
    import numpy as np

    return np.random.default_rng(0).standard_normal((2, size, size), np.float32)


def _sample(call: Call) -> float:
    call()  # warms up
    return percentile([seconds_of(call) for _ in range(_CALLS)], 50)


def _sample_numpy(threads: int, size: int) -> float:
    x, weights = _operands(size)
    return _sample(lambda: x @ weights.T)


def summarize(row: Record) -> Record:
    return paired_ratio(row["blas_seconds"], row["seconds"])


def tables(report: Record) -> Iterator[str]:
    rows = []
    for row, ratio in zip(report["blas"], report["summary"]["blas"], strict=True):
        rates = [[row["size"] ** 3 / each for each in row[field]] for field in ("seconds", "blas_seconds")]
        cells = [samples_cell(each, 1e9) for each in rates]
        rows.append([row["size"], row["threads"], *cells, ratio_cell(ratio), row["blas"]])
    header = ["Size", "Threads", "fatsimd", "NumPy", "Ratio", "BLAS"]
    return table("Square float32 products", "GMAC/s, with fatsimd's weights packed beforehand.", header, rows)
