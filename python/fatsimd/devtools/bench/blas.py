"""A float32 product through `fatsimd.matmul`, beside NumPy's.

A BLAS takes its thread count when it is loaded, and its threads spin after a call. So each of its samples
is a process of its own, which has ended before ours begins.
"""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from fatsimd._errors import Error
from fatsimd.arrays import matmul, quantize
from fatsimd.core.statistics import percentile
from fatsimd.devtools.bench.report import Record

SIZE = 1024
_CALLS = 9
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def measure_blas(threads: int, repetitions: int) -> Record:
    x, weights = _operands(SIZE)
    product = functools.partial(matmul, x, quantize(weights, "f32"), threads=threads)
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
    ours, theirs = [], []
    for _ in range(repetitions):
        command = [sys.executable, "-m", __name__, str(SIZE)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Error(f"NumPy's product could not be timed: {done.stderr.strip()[-200:]}")
        library, seconds = json.loads(done.stdout)
        theirs.append(seconds)
        ours.append(_median_seconds(product))
    return {"threads": threads, "size": SIZE, "seconds": ours, "blas": library, "blas_seconds": theirs}


def _operands(size: int) -> Any:
    import numpy as np

    return np.random.default_rng(0).standard_normal((2, size, size), np.float32)


def _median_seconds(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_CALLS + 1):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return percentile(seconds[1:], 50)


def blas_name() -> str:
    import numpy as np

    built = getattr(np.__config__, "CONFIG", {}).get("Build Dependencies", {}).get("blas", {})
    library = f"{built.get('name', 'BLAS')} {built.get('version', '')}".strip()
    return f"{library} (NumPy {np.__version__})"


def _time_numpy(size: int) -> tuple[str, float]:
    x, weights = _operands(size)
    return blas_name(), _median_seconds(lambda: x @ weights.T)


if __name__ == "__main__":
    print(json.dumps(_time_numpy(int(sys.argv[1]))))
