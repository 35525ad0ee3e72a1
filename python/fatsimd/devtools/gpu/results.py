"""What a suite of `fatsimd gpu` yields."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from fatsimd.core.statistics import Interval, ratio_interval
from fatsimd.devtools.bench.timing import interleave, seconds_of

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
    samplers = {"baseline": lambda: seconds_of(baseline), "candidate": lambda: seconds_of(candidate)}
    seconds = interleave(samplers, _ROUNDS[size])
    return ratio_interval(seconds["baseline"], seconds["candidate"])
