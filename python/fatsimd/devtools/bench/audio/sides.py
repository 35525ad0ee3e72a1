"""One side of a race."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fatsimd.devtools.bench.exact import median_seconds


class Side(NamedTuple):
    turn: Callable[[float], float]  # runs for about that many seconds, and gives those of one clip
    output: Any  # [frames, channels] of its first clip, or None if it does the job by another algorithm
    note: str = ""


Sides = dict[str, Side | str]  # a string says why there is none


def of_call(call: Callable[[], Any], as_ours: Callable[[Any], Any] | None = None) -> Side:
    """`as_ours` makes [frames, channels] of the result, outside the timing."""
    first = call()
    return Side(lambda seconds: median_seconds(call, seconds), as_ours and as_ours(first).copy())
