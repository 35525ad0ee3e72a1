"""Decibels, notes and times, and the check of a block's settings."""

import numpy as np

from fatsimd.dsp.language import tracer
from fatsimd.dsp.language.primitives import clip, exp, exp2, log, maximum, sample_rate
from fatsimd.dsp.language.signals import Signal, Value, signal

_NEPERS_PER_DB = 0.11512925464970229
LN_1000 = 6.907755278982137  # 60 dB in time constants
LONGEST_TIME = 100.0  # seconds; beyond it a float32 pole is too near 1


def within(name: str, value: Value, low: float, high: float) -> Signal:
    """Numbers outside the range are an error. A signal cannot be known yet, and is clipped."""
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Signal) for item in items):
        return clip(value, low, high)
    values = tracer.floats(value, name)
    if len(outside := values[~((values >= np.float32(low)) & (values <= np.float32(high)))]):
        tracer.fail(f"{name} is {outside[0]:g}; it must be from {low:g} to {high:g}")
    return signal(values)


def db_to_gain(db: Value) -> Signal:
    return exp(signal(db) * _NEPERS_PER_DB)


def gain_to_db(gain: Value) -> Signal:
    """Of the magnitude. Silence gives -200."""
    return log(maximum(abs(signal(gain)), 1e-10)) * (1 / _NEPERS_PER_DB)


def midi_to_hz(note: Value) -> Signal:
    """In equal temperament, with note 69 at 440 Hz."""
    return 440 * exp2((signal(note) - 69) / 12)


def pole(name: str, seconds: Value, constants: float = 1) -> Signal:
    """The share of a distance that remains after each sample, if `seconds` are that many time constants."""
    return exp(-constants / maximum(within(name, seconds, 0, LONGEST_TIME) * sample_rate(), 1e-3))
