"""Convolution with a stereo response of 2 seconds, without latency."""

import numpy as np
from numpy.typing import NDArray

from fatsimd import dsp


def response(rate: float) -> NDArray[np.float32]:
    """Noise that falls by 60 dB. A recorded one would come from soundfile.read."""
    taps = round(2 * rate)
    fall = np.cumprod(np.full((taps, 1), 1 - 6.9 / taps), axis=0)
    return np.asarray(np.random.default_rng(0).uniform(-0.02, 0.02, (taps, 2)) * fall, np.float32)


def effect(x: dsp.Signal) -> dsp.Signal:
    return dsp.convolve(x, response(dsp.sample_rate()))
