"""Oscillators. Frequencies are in hertz."""

from fatsimd.dsp.language.primitives import maximum, sample_rate, sin_turns
from fatsimd.dsp.language.signals import Signal, Value, signal
from fatsimd.dsp.library.recurrences import cycle, smooth_ramp
from fatsimd.dsp.library.units import within


def phasor(frequency: Value) -> Signal:
    """Rises from 0 to 1 in each period. It is not band-limited."""
    return cycle(signal(frequency) / sample_rate())


def sine(frequency: Value) -> Signal:
    return sin_turns(phasor(frequency))


def _phase_and_period(frequency: Value) -> tuple[Signal, Signal]:
    step = signal(frequency) / sample_rate()
    return cycle(step), 1 / maximum(abs(step), 1e-9)


def saw(frequency: Value) -> Signal:
    """A band-limited sawtooth that rises from -1 to 1."""
    return smooth_ramp(*_phase_and_period(frequency))


def square(frequency: Value, width: Value = 0.5) -> Signal:
    """Band-limited. It is 1 for the share `width` of each period, and then -1."""
    phase, period = _phase_and_period(frequency)
    width = within("width", width, 0, 1)
    return smooth_ramp((phase - width) % 1, period) - smooth_ramp(phase, period) + (2 * width - 1)


def triangle(frequency: Value) -> Signal:
    """Band-limited by a cubic on either side of each corner (PolyBLAMP). It starts at -1."""
    phase, period = _phase_and_period(frequency)
    from_top = abs(phase - 0.5)
    top, bottom = (maximum(1 - distance * period, 0) for distance in (from_top, 0.5 - from_top))
    return 1 - 4 * from_top + (bottom**3 - top**3) * (4 / 3 / period)
