"""A hall: a feedback delay network of 16 lines."""

from fatsimd import dsp

RT60, DAMPING, MIX = 2.0, 0.5, 0.3


def effect(x: dsp.Signal) -> dsp.Signal:
    return dsp.reverb(
        x,
        rt60=dsp.param("rt60", RT60, 0.1, 30),
        damping=dsp.param("damping", DAMPING, 0, 0.95),
        mix=dsp.param("mix", MIX, 0, 1),
    )
