from fatsimd import dsp


def effect(x):
    echo = dsp.feedback(x.lanes)
    echo.define(x + dsp.param("decay", 0.5, 0, 0.99) * dsp.delay(echo, 20.5))
    chorus = dsp.delay(echo, 30 + 9 * dsp.sine(100), longest=40)
    y = dsp.select(dsp.param("chorus", 0, 0, 1) > 0, chorus, dsp.lowpass(echo, 3000))
    y = dsp.convolve(y, [0.5, 0.25, 0.125]) + 0.01 * dsp.noise(1)
    y += dsp.table([0, 0.1, 0.3], 4 * x, interpolate=True)
    return dsp.latency(dsp.select(abs(y) > 9, dsp.tanh(dsp.exp(y) * dsp.sin(y) - y * y + 1), y), 2)
