"""The recurrences that have fused kernels. The compiler finds them by their shape, also in a user's own code,
so the order of the arithmetic here is that of libsimd/kernels/audio and must not change alone."""

from fatsimd.dsp.language.primitives import clip, delay, feedback, floor, maximum, select
from fatsimd.dsp.language.signals import Signal, Value, lanes_of, signal


def _signals(*values: Value) -> list[Signal]:
    return [signal(value, lanes_of(*values)) for value in values]


def onepole(x: Value, pole: Value) -> Signal:
    """y[n] = x[n] + pole * y[n - 1]."""
    y = feedback(lanes_of(x, pole))
    return y.define(delay(y) * pole + x)


def follower(x: Value, rising: Value, falling: Value) -> Signal:
    """Moves towards `x`. At each sample the share `rising` or `falling` of the distance remains."""
    y = feedback(lanes_of(x, rising, falling))
    x, last = signal(x, y.lanes), delay(y)
    return y.define((last - x) * select(last < x, rising, falling) + x)


def biquad(x: Value, b0: Value, b1: Value, b2: Value, a1: Value, a2: Value) -> Signal:
    """One second-order section in transposed direct form II, as SciPy's."""
    y = feedback(lanes_of(x, b0, b1, b2, a1, a2))
    x = signal(x, y.lanes)
    return y.define(x * b0 + delay(x * b1 + delay(x * b2 - y * a2) - y * a1))


def state_variable(x: Value, a1: Value, a2: Value, a3: Value) -> tuple[Signal, Signal]:
    """The low-pass and band-pass outputs of a trapezoidal state-variable filter. With g = tan(pi f / rate):
    a1 = 1 / (1 + g (g + 1 / Q)), a2 = g a1 and a3 = g a2."""
    x, a1, a2, a3 = _signals(x, a1, a2, a3)
    next1, next2 = feedback(x.lanes), feedback(x.lanes)
    s1, s2 = delay(next1), delay(next2)
    rest = x - s2
    band, low = s1 * a1 + rest * a2, s1 * a2 + s2 + rest * a3
    next1.define(band + band - s1)
    next2.define(low + low - s2)
    return low, band


def four_poles(x: Value, gain: Value, keep: Value, resonance: Value, scale: Value) -> Signal:
    """A ladder of trapezoidal one-pole stages, with its feedback solved and a soft clip at its input. With
    g = tan(pi f / rate) and the loop gain k: gain = g / (1 + g), keep = 1 - gain, resonance = k keep, and
    scale = 1 / (1 + k gain^4)."""
    x, gain, keep, resonance, scale = _signals(x, gain, keep, resonance, scale)
    nexts = [feedback(x.lanes) for _ in range(4)]
    s = [delay(each) for each in nexts]
    y = clip((x - (((s[0] * gain + s[1]) * gain + s[2]) * gain + s[3]) * resonance) * scale, -1.5, 1.5)
    y = y - y * y * (y * (4 / 27))
    for state, following in zip(s, nexts, strict=True):
        y = y * gain + state * keep
        following.define(y + y - state)
    return y


def cycle(step: Value) -> Signal:
    """A phase that starts at 0, grows by `step` at each sample, and wraps at 1."""
    following = feedback(lanes_of(step))
    phase = delay(following)
    moved = phase + step
    following.define(moved - floor(moved))
    return phase


def smooth_ramp(phase: Signal, period: Value) -> Signal:
    """2 phase - 1, with a parabola on either side of the jump (PolyBLEP). `period` is in samples."""
    after, before = maximum(1 - phase * period, 0), maximum(1 - (1 - phase) * period, 0)
    return phase + phase - 1 + (after * after - before * before)
