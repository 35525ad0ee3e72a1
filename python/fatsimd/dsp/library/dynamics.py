"""Blocks that work on the level. The compressor and the limiter give all lanes the same gain."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from fatsimd.dsp.language import tracer
from fatsimd.dsp.language.primitives import clip, delay, latency, maximum, real, sample_rate, table, tanh
from fatsimd.dsp.language.signals import Signal, Value, signal
from fatsimd.dsp.library.recurrences import follower
from fatsimd.dsp.library.units import db_to_gain, gain_to_db, pole, within

_LOUDEST = 1e6  # a detector clips its input to this, or an infinite sample would silence what follows
_MARGIN = 1 - 2e-6  # more than the error of db_to_gain


def _loudest(x: Value) -> Signal:
    return clip(functools.reduce(maximum, abs(signal(x))), 0, _LOUDEST)


def compressor(
    x: Value,
    threshold_db: Value = -20,
    ratio: Value = 4,
    attack: Value = 0.01,
    release: Value = 0.1,
    *,
    knee_db: Value = 0,
    makeup_db: Value = 0,
    sidechain: "Value | None" = None,
) -> Signal:
    """Feed-forward, on peaks. `attack` and `release` are the time constants of the reduction in decibels."""
    over = gain_to_db(_loudest(x if sidechain is None else sidechain)) - threshold_db
    knee = within("knee_db", knee_db, 0, 100)
    if isinstance(knee_db, int | float) and not knee_db:
        over = maximum(over, 0)
    else:
        inside = clip(over + knee / 2, 0, knee)
        over = maximum(over, inside * inside * (0.5 / maximum(knee, 1e-6)))
    wanted = over * (1 - 1 / within("ratio", ratio, 1, math.inf))
    return signal(x) * db_to_gain(
        makeup_db - follower(wanted, pole("attack", attack), pole("release", release))
    )


def _sliding(combine: Callable[[Signal, Signal], Signal], x: Signal, width: int) -> Signal:
    """Combines the last `width` samples by doubling. Unlike a running sum, it gathers no error."""
    result, reach = x, 1
    for bit in f"{width:b}"[1:]:
        result, reach = combine(result, delay(result, reach)), 2 * reach
        if bit == "1":
            result, reach = combine(result, delay(x, reach)), reach + 1
    return result


def limiter(x: Value, ceiling_db: Value = -1, release: Value = 0.05, *, lookahead: float = 0.005) -> Signal:
    """No sample of the output is above the ceiling. The look-ahead, in seconds, is its latency."""
    ahead = round(real("lookahead", lookahead, 0, 1) * sample_rate())
    ceiling = db_to_gain(within("ceiling_db", ceiling_db, -60, 60)) * _MARGIN
    # The gain follows a moving average of the excess over the ceiling. Each term of that average is a maximum
    # over a window that includes the sample now leaving the delay, so the gain is low enough for that sample.
    excess = _sliding(maximum, maximum(_loudest(x) - ceiling, 0), ahead + 1)
    total = _sliding(operator.add, follower(excess, 0, pole("release", release)), ahead + 1)
    limited = delay(x, ahead) * (ceiling / (total * (1 / (ahead + 1)) + ceiling))
    return latency(clip(limited, -ceiling, ceiling), ahead)  # the clip takes off what rounding left


def _cubic(x: Signal) -> Signal:
    x = clip(x, -1.5, 1.5)
    return x - x * x * x * (4 / 27)


_CURVES: dict[str, Callable[[Signal], Signal]] = {
    "tanh": tanh,
    "cubic": _cubic,
    "hard": lambda x: clip(x, -1, 1),
}


def waveshaper(x: Value, drive_db: Value = 0, curve: Any = "tanh") -> Signal:
    """`curve` is a name, or the outputs for evenly spaced inputs from -1 to 1. It does not oversample."""
    driven = signal(x) * db_to_gain(drive_db)
    if not isinstance(curve, str):
        points = tracer.floats(curve, "the curve")
        return table(points, (driven + 1) * ((len(points) - 1) / 2), interpolate=True)
    if curve not in _CURVES:
        tracer.fail(f"there is no curve {curve!r:.40}; give {', '.join(_CURVES)} or an array of outputs")
    return _CURVES[curve](driven)
