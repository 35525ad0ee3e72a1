"""Programs that between them use every block of the library and every kind of kernel. They take stereo."""

import numpy as np

from fatsimd import dsp
from fatsimd.dsp import Signal


def filters(x: Signal) -> Signal:
    hertz = dsp.param("hertz", 900, 20, 20_000)
    plain = dsp.lowpass, dsp.highpass, dsp.bandpass, dsp.notch, dsp.allpass
    return dsp.stack(
        [
            *(block(x, hertz) for block in plain),
            *(block(x, 3000, -6) for block in (dsp.peak, dsp.low_shelf, dsp.high_shelf)),
            *dsp.svf(x, hertz + 500 * x[0]),
            dsp.ladder(x, hertz, 0.7),
            dsp.sosfilt([[0.2, 0.4, 0.2, 1, -0.5, 0.3]] * 3, x),
            dsp.fir(x, [0.25, -0.5, 0.25]),
        ]
    )


def dynamics(x: Signal) -> Signal:
    shaped = [dsp.waveshaper(x, dsp.param("drive", 6, 0, 24), curve) for curve in ("tanh", [-1, -0.1, 0.8])]
    return dsp.stack([dsp.compressor(x), dsp.limiter(2 * x), dsp.envelope(x), dsp.adsr(x > 0.5), *shaped])


def sources(x: Signal) -> Signal:
    pitch = dsp.midi_to_hz(dsp.param("notes", [40 + voice for voice in range(37)], 0, 127))
    waves = [dsp.pan(block(pitch), 0.3) for block in (dsp.sine, dsp.saw, dsp.square, dsp.triangle)]
    functions = [
        function(3 * x) for function in (dsp.exp, dsp.log, dsp.sin, dsp.cos, dsp.sqrt, dsp.gain_to_db)
    ]
    return dsp.stack([*waves, *functions, dsp.mix(x, dsp.noise(7, 2)), dsp.switch(4 * x, x, 1 / x, -x)])


def loops(x: Signal) -> Signal:
    """Feedback of each length that gets another kind of loop: in a lane, across lanes, and convolved."""
    short, crossed, long, convolved = (dsp.feedback(lanes) for lanes in (2, 2, 2, 1))
    short.define(x + 0.5 * dsp.delay(short, 1) - 0.3 * dsp.delay(short, 3))
    crossed.define(x + 0.6 * dsp.delay(crossed, 1)[::-1])
    long.define(x + 0.7 * dsp.delay(long, 50 + 20 * x, shortest=30, longest=80))
    response = np.random.default_rng(0).uniform(-0.01, 0.01, 1600)
    convolved.define(x[0] + dsp.convolve(dsp.delay(convolved, 100), response))
    return dsp.stack([short, crossed, long, convolved])


PROGRAMS = filters, dynamics, sources, loops
