"""Pan and mix."""

from fatsimd.dsp.language.primitives import sin_turns, sum
from fatsimd.dsp.language.signals import Signal, Value, stack
from fatsimd.dsp.library.units import within


def pan(x: Value, position: Value = 0) -> Signal:
    """Places each lane from -1, left, to 1, right, at constant power, and adds them up to stereo."""
    position = within("position", position, -1, 1)
    return stack([sum(x * sin_turns(side / 8)) for side in (1 - position, 1 + position)])


def mix(dry: Value, wet: Value, amount: Value = 0.5) -> Signal:
    """A straight line from `dry` at 0 to `wet` at 1."""
    amount = within("the mix", amount, 0, 1)
    return dry * (1 - amount) + wet * amount
