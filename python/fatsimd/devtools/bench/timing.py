"""Ways to time things."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fatsimd._errors import Error
from fatsimd.core.statistics import percentile

Call = Callable[[], Any]
Sample = TypeVar("Sample")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_BLAS_SPIN_SECONDS = 0.12


def interleave(
    samplers: Mapping[str, Callable[[], Sample]],
    repetitions: int,
    *,
    rotate: bool = False,
    before_round: Call = lambda: None,
) -> dict[str, list[Sample]]:
    """Takes one sample from each in turn, so that a drift in the machine's speed affects all alike.

    With `rotate`, each round begins with the next one, so that none always follows the same neighbour.
    """
    labels = list(samplers)
    samples: dict[str, list[Sample]] = {label: [] for label in labels}
    for repetition in range(repetitions):
        before_round()
        first = repetition % len(labels) if rotate else 0
        for label in labels[first:] + labels[:first]:
            samples[label].append(samplers[label]())
    return samples


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call: Call, seconds: float) -> float:
    """Repeats the call for about that many seconds, and at least once. Returns the median call's time."""
    taken = [seconds_of(call)]
    while sum(taken) < seconds:
        taken.append(seconds_of(call))
    return percentile(taken, 50)


def wait_for_blas(threads: int) -> None:
    """After a call, a BLAS's threads spin for a while, and would take cores from the next sample."""
    if threads > 1:
        time.sleep(_BLAS_SPIN_SECONDS)


def in_subprocess(what: str, function: Callable[..., Any], threads: int, *arguments: float) -> Any:
    """Returns `function(threads, *arguments)`, which must be JSON, from a new process.

    That is the only way to set a BLAS's thread count, which it reads from the environment as it is loaded.
    """
    module, name = function.__module__, function.__name__
    script = f"import json, {module}; print(json.dumps({module}.{name}(*{[threads, *arguments]!r})))"
    environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(threads))
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"its process ended with {done.returncode}"
        raise Error(f"{what} could not be timed: {cause}")
    return json.loads(done.stdout)
