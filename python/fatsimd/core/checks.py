"""Checks of users' arguments, made before ctypes could silently wrap them."""

import contextlib
import math
import numbers
import operator
from typing import Any

from fatsimd import _native
from fatsimd._errors import ArgumentError


def whole(name: str, value: Any, least: int, most: int | None = None) -> int:
    """`value` as an int, if it is an integer from `least` to `most`. A bool does not count as one.

    By default `most` is the library's largest dimension.
    """
    most = _native.constants().max_dimension if most is None else most
    with contextlib.suppress(TypeError):  # an array has __index__ too, but that raises unless it is a scalar
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= most:
            return number
    raise ArgumentError(f"{name} is {value!r:.60}; it must be a whole number from {least} to {most}")


def real(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """`value` as a float, if it is a finite number from `least` to `most`."""
    with contextlib.suppress(OverflowError):  # an integer too large for a float
        if isinstance(value, numbers.Real) and least <= float(value) <= most and not math.isinf(value):
            return float(value)
    bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
    raise ArgumentError(f"{name} is {value!r:.60}; it must be a number {bounds}")


def thread_count(threads: Any) -> int:
    """The count in the library's convention, in which 0 asks for the default."""
    return 0 if threads is None else whole("threads", threads, 1, _native.constants().max_threads)
