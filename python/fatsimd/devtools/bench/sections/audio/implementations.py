"""What is timed: one implementation of a case, by fatsimd or by a peer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fatsimd.devtools.bench.timing import Call, median_seconds


class Implementation(NamedTuple):
    sample: Callable[[float], float]  # runs for about that many seconds, and returns the time of one clip
    output: Any  # [frames, channels] of its first clip, or None if it uses another algorithm
    note: str = ""


Implementations = dict[str, Implementation | str]  # by label; a string says why it is missing


def of_call(call: Call, to_frames: Callable[[Any], Any] | None = None) -> Implementation:
    """`to_frames` turns the call's result into [frames, channels]. It is not timed."""
    first = call()
    return Implementation(
        lambda seconds: median_seconds(call, seconds), to_frames and to_frames(first).copy()
    )
