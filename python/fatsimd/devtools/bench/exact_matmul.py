"""exact.matmul beside DGEMM, and beside the other ways to a more precise or an exact product."""

import functools
import importlib
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fatsimd.core.receipt import unknown
from fatsimd.devtools.bench.blas import blas_name
from fatsimd.devtools.bench.exact import SPIN_SECONDS, in_a_process
from fatsimd.devtools.bench.report import Record

SIZE = 1024
INTEGER_BITS = 27
DGEMM = "NumPy float64"
_STRIP = 16  # rows, for the peers whose loops take seconds and treat every row alike


@dataclass(frozen=True)
class _Peer:
    call: Callable[[], object]
    version: str
    rows: int


def measure_exact_matmul(threads: int, repetitions: int) -> list[Record]:
    rows: list[Record] = in_a_process(__name__, threads, repetitions, SIZE)
    return rows


def _on_a_strip(a: Any, b: Any, dtype: Any, version: str) -> _Peer:
    strip, whole = a[:_STRIP].astype(dtype), b.astype(dtype)
    return _Peer(lambda: strip @ whole, version, len(strip))


def _xprec(a: Any, b: Any) -> _Peer:
    xprec = importlib.import_module("xprec")
    return _on_a_strip(a, b, xprec.ddouble, xprec.__version__)


def _flint(a: Any, b: Any, threads: int) -> _Peer:
    """Its matrices are made beforehand, and its result is not converted."""
    flint = importlib.import_module("flint")
    flint.ctx.threads = threads
    left, right = flint.fmpz_mat(a.tolist()), flint.fmpz_mat(b.tolist())
    return _Peer(lambda: left * right, flint.__version__, len(a))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _measure(threads: int, repetitions: int, size: int) -> list[Record]:
    import numpy as np

    from fatsimd import exact

    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, size, size))
    i, j = random.integers(-(1 << INTEGER_BITS - 1), 1 << INTEGER_BITS - 1, (2, size, size))
    exact.matmul(a, b, threads=threads)  # starts the pool
    long_double = f"{np.finfo(np.longdouble).nmant + 1} bits"
    makers: dict[str, Callable[[], _Peer]] = {
        DGEMM: lambda: _Peer(lambda: a @ b, blas_name(), size),
        "NumPy longdouble": lambda: _on_a_strip(a, b, np.longdouble, long_double),
        "xprec": lambda: _xprec(a, b),
        "NumPy int64": lambda: _on_a_strip(i, j, np.int64, np.__version__),
        "python-flint": lambda: _flint(i, j, threads),
    }
    peers, records = {}, dict[str, Record]()
    for name, make in makers.items():
        try:
            peers[name] = peer = make()
            records[name] = {"version": peer.version, "rows": peer.rows, "seconds": []}
        except ImportError:
            records[name] = unknown("seconds", "it is not installed")

    product = functools.partial(exact.matmul, threads=threads)
    cases: dict[str, tuple[Callable[[], object], list[str]]] = {
        "exact": (lambda: product(a, b), [DGEMM, "NumPy longdouble", "xprec"]),
        "fp64": (lambda: product(a, b, accuracy="fp64"), [DGEMM]),
        "double-double": (lambda: product(a, b, accuracy="double-double"), [DGEMM, "xprec"]),
        f"{INTEGER_BITS}-bit integers": (lambda: product(i, j), [DGEMM, "NumPy int64", "python-flint"]),
    }
    rows: list[Record] = [
        {"threads": threads, "size": size, "case": case, "seconds": []}
        | {"peers": {name: records[name] for name in rivals}}
        for case, (_, rivals) in cases.items()
    ]
    for _ in range(repetitions):
        peers[DGEMM].call()  # wakes its threads
        for name, peer in peers.items():
            records[name]["seconds"].append(_seconds(peer.call) * size / peer.rows)
        time.sleep(SPIN_SECONDS * (threads > 1))
        for row, (call, _) in zip(rows, cases.values(), strict=True):
            with exact.receipt() as receipt:
                row["seconds"].append(_seconds(call))
            row["details"], row["scratch_bytes"] = receipt["details"][0], receipt["scratch_bytes"]
    return rows


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
