"""Cascades of second-order sections."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fatsimd.dsp.language import tracer
from fatsimd.dsp.language.signals import Signal, Value, signal
from fatsimd.dsp.library.recurrences import biquad


def _balanced(bank: NDArray[np.float64]) -> NDArray[np.float64]:
    """Moves powers of two from section to section, until the gain up to each peaks near 1. SciPy puts all of
    it in the first, whose output can then be small enough to be cleaned away. No rounding changes."""
    near = np.ldexp(1.0, -np.arange(7, 40))
    u = np.concatenate([near, np.arange(1, 128) / 128, 1 - near])  # sin^2 of half the frequency
    c0, c1, c2 = bank.reshape(len(bank), -1, 2, 3, 1).transpose(3, 1, 2, 0, 4)
    real = c0 + c1 + c2 - 2 * u * (c0 + c2)
    squares = real * real + 4 * u * (1 - u) * (c0 - c2) * (c0 - c2)
    power = np.ones((len(bank), len(u)))
    for section, (above, below) in enumerate(squares[:-1]):
        power *= above / np.maximum(below, 1e-100)
        shift = -(np.frexp(power.max(axis=1, keepdims=True))[1] // 2)
        power = np.ldexp(power, 2 * shift)
        bank[:, section, :3] = np.ldexp(bank[:, section, :3], shift)
        bank[:, -1, :3] = np.ldexp(bank[:, -1, :3], -shift)
    return bank


def sosfilt(sos: Any, x: Value) -> Signal:
    """As scipy.signal.sosfilt. `sos` is [sections, 6], or [lanes, sections, 6] for a bank of filters."""
    shape = tracer.floats(sos, "sos", 3).shape
    if shape[-1] != 6:
        tracer.fail(f"sos has the shape {shape}; it must be [sections, 6] or [lanes, sections, 6]")
    bank = np.array(sos, np.float64, ndmin=3)
    if not np.isfinite(bank).all() or not bank[..., 3].all():
        tracer.fail("sos must be finite, and a0, the fourth of each section, must not be 0")
    y = signal(x)
    for b0, b1, b2, _, a1, a2 in _balanced(bank / bank[..., 3:4]).transpose(1, 2, 0):
        y = biquad(y, b0, b1, b2, a1, a2)
    return y
