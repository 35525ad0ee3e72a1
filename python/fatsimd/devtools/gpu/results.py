"""What a suite of `fatsimd gpu` yields."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from fatsimd.core.statistics import Interval, ratio_interval

Size = Literal["small", "full"]

_ROUNDS = {"small": 3, "full": 5}


class Check(NamedTuple):
    name: str
    devices: str
    fault: str | None  # None if the devices gave the CPU's bits


class Figure(NamedTuple):
    name: str
    devices: str
    against: str
    ratio: Interval  # above 1, the devices are faster
    target: float | None = None  # for a GPU at the full size


def speedup(candidate: Callable[[], object], baseline: Callable[[], object], size: Size) -> Interval:
    """How many times faster the candidate is, from alternating runs. A warm-up compiles and tunes."""
    candidate()
    seconds: tuple[list[float], list[float]] = [], []
    for _ in range(_ROUNDS[size]):
        for run, timings in zip((baseline, candidate), seconds, strict=True):
            start = time.perf_counter()
            run()
            timings.append(time.perf_counter() - start)
    return ratio_interval(*seconds)
