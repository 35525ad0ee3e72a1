"""A feedback delay network, after Jot and Chaigne."""

import functools
import itertools
import math
import operator

from fatsimd.dsp.language.primitives import delay, exp, feedback, real, sample_rate, sqrt
from fatsimd.dsp.language.signals import Signal, Value, lanes_of, signal, stack
from fatsimd.dsp.language.tracer import fail
from fatsimd.dsp.library import mixing
from fatsimd.dsp.library.recurrences import onepole
from fatsimd.dsp.library.units import LN_1000, LONGEST_TIME, within

LINES = 16
_SHORTEST, _GROWTH = 0.023, 1.08  # seconds, and from one line to the next
# A bent function: the Hadamard matrix spreads these signs evenly over all lines.
NEGATED = frozenset(line for line in range(LINES) if (line & line >> 2).bit_count() % 2)


def line_lengths(rate: float, size: float) -> list[int]:
    """Different primes, so that echoes seldom coincide."""
    lengths, wanted = [1], _SHORTEST * size * rate
    for _ in range(LINES):
        candidates = itertools.count(max(round(wanted), lengths[-1] + 1))
        lengths.append(next(n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1))))
        wanted *= _GROWTH
    return lengths[1:]


def _hadamard(lines: list[Signal]) -> list[Signal]:
    """Not scaled."""
    if len(lines) == 1:
        return lines
    pairs = list(zip(_hadamard(lines[: len(lines) // 2]), _hadamard(lines[len(lines) // 2 :]), strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]


def reverb(x: Value, rt60: Value = 2, damping: Value = 0.5, mix: Value = 0.3, *, size: float = 1) -> Signal:
    """Low frequencies fall by 60 dB in `rt60` seconds, and the highest in the share 1 - `damping` of that.
    Undamped, the wet signal has about the power of the dry one. `size` scales the delays."""
    x, rate = signal(x), sample_rate()
    if x.lanes > LINES or lanes_of(rt60, damping) > 1:
        fail(f"a reverb takes up to {LINES} channels, with one rt60 and one damping; use dsp.each for more")
    lengths = line_lengths(rate, real("size", size, 0.1, 10))
    # Each line loses in proportion to its length, so every path decays at the same rate.
    loss = -LN_1000 / rate / within("rt60", rt60, 0.05, LONGEST_TIME)
    low, high = exp(loss * lengths), exp(loss / (1 - within("damping", damping, 0, 0.95)) * lengths)
    poles = (low - high) / (low + high + 1e-30)
    gains = low * (1 - poles) / math.sqrt(LINES)
    fed = list(x * (sqrt(1 - exp(loss * (2 * sum(lengths) / LINES))) * math.sqrt(x.lanes / LINES)))

    lines = [feedback() for _ in lengths]
    ends = [delay(line, length) for line, length in zip(lines, lengths, strict=True)]
    damped = [onepole(end * gain, pole) for end, gain, pole in zip(ends, gains, poles, strict=True)]
    for index, (line, mixed) in enumerate(zip(lines, _hadamard(damped), strict=True)):
        source = fed[index % x.lanes]
        line.define(mixed - source if index in NEGATED else mixed + source)
    wet = stack([functools.reduce(operator.add, ends[lane :: x.lanes]) for lane in range(x.lanes)])
    return mixing.mix(x, wet, mix)
