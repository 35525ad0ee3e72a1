"""Synthetic operands for timing kernels, without NumPy."""

import random
from array import array

from fatsimd import _native

# In every format, these bytes make scales and weights that are finite and not subnormal.
_HARMLESS = bytes(0x30 | byte & 0xF for byte in range(256))


def stored_row(format: str, columns: int) -> bytes:
    """One row of random weights, as a GGUF file stores it."""
    return random.Random(0).randbytes(_native.row_bytes(format, columns)).translate(_HARMLESS)


def noise(count: int) -> "array[float]":
    """Uniform in [-1, 1). It repeats with a prime period, so that neighbouring rows and blocks differ."""
    generator = random.Random(0)
    period = array("f", [generator.random() * 2 - 1 for _ in range(4099)])
    return (period * (count // len(period) + 1))[:count]
