"""The signals that a program is verified on."""

import math
from typing import NamedTuple

import numpy as np

from fatsimd.dsp.ir import Floats


class Stimulus(NamedTuple):
    name: str
    audio: Floats  # [frames, channels]
    tone: float | None = None  # a sine's cycles per sample


def standard(frames: int, channels: int, rate: float) -> list[Stimulus]:
    """The channels differ, so that a swap shows."""
    if not channels:
        return [Stimulus("generator", np.zeros((frames, 0), np.float32))]
    t, gains = np.arange(frames)[:, None], 1 - np.arange(channels) / (2 * channels)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (frames, channels))
    low, middle = min(101 / rate, 0.02), min(997 / rate, 0.2)
    lowest = min(20 / rate, 0.01)
    growth = math.log(0.49 / lowest) / frames
    spoiled = {"nan": noise.copy(), "inf": noise.copy()}
    spoiled["nan"][frames // 4, 0] = np.nan
    spoiled["inf"][frames // 4, 0], spoiled["inf"][frames // 2, -1] = np.inf, -np.inf
    signals = {
        "impulse": (t == 0) * gains,
        "low sine": 0.5 * np.sin(math.tau * low * t) * gains,
        "sine": 0.5 * np.sin(math.tau * middle * t) * gains,
        "sweep": 0.5 * np.sin(math.tau * lowest * np.expm1(growth * t) / growth) * gains,
        "noise": noise,
        "silence": np.zeros_like(noise),
        "dc": np.full_like(noise, 0.5) * gains,
        "nyquist": (0.5 - t % 2) * gains,
        "clipping": np.clip(8 * np.sin(math.tau * middle * t) * gains, -2, 2),
        **spoiled,
    }
    tones = {"low sine": low, "sine": middle}
    return [Stimulus(name, x.astype(np.float32), tones.get(name)) for name, x in signals.items()]
