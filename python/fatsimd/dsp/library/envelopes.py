"""Envelopes. Times are in seconds."""

from fatsimd.dsp.language.primitives import floor, maximum, sample_rate, select
from fatsimd.dsp.language.signals import Signal, Value, signal
from fatsimd.dsp.library.recurrences import follower, onepole
from fatsimd.dsp.library.units import LN_1000, LONGEST_TIME, pole, within


def envelope(x: Value, attack: Value = 0.01, release: Value = 0.1) -> Signal:
    """Follows |x|. `attack` and `release` are time constants: the time to go 63% of the way."""
    return follower(abs(signal(x)), pole("attack", attack), pole("release", release))


def adsr(
    gate: Value, attack: Value = 0.01, decay: Value = 0.1, sustain: Value = 0.7, release: Value = 0.3
) -> Signal:
    """While the gate is above 0: a straight line from where it is to 1, then a fall to `sustain`.
    After that, a fall to 0. Each fall is exponential, and is within 60 dB of its end after its time."""
    held = signal(gate) > 0
    steps = maximum(floor(within("attack", attack, 0, LONGEST_TIME) * sample_rate() + 0.5), 1)
    left = steps + 1 - onepole(held, held)  # the steps of the attack to come, with this one
    settling = left < 1
    # Going 1 / left of the way at each step draws a straight line, so one follower does every stage.
    keep = select(held, 1 - 1 / left, pole("release", release, LN_1000))
    keep = select(settling, pole("decay", decay, LN_1000), keep)
    return follower(select(settling, within("sustain", sustain, 0, 1), held), keep, keep)
