"""The reference interpreter, held to SciPy and to plain loops."""

import numpy as np
import pytest

import needs
from fatsimd import dsp
from fatsimd.dsp import ir
from fatsimd.dsp.ir import reference


def noise(frames, channels=1):
    return np.random.default_rng(1).uniform(-1, 1, (frames, channels)).astype(np.float32)


def interpret(function, audio, **options):
    return reference.interpret(dsp.compile(function, channels=audio.shape[1]).graph(), audio, **options)


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(reference, "_VALUES_AT_ONCE", 0)


@pytest.mark.parametrize("lanes", [1, 3, 16])
def test_a_biquad_is_scipys(lanes, short_blocks):
    x, b, a = noise(600, lanes), [0.25, 0.5, 0.125], [1, -1.75, 0.875]
    expected = needs.module("scipy.signal").lfilter(b, a, x.astype(np.float64), axis=0)
    assert abs(interpret(lambda x: dsp.biquad(x, *b, *a[1:]), x) - expected).max() < 1e-12


@pytest.mark.parametrize("lanes", [1, 16])
def test_a_phase_is_a_running_sum(lanes, short_blocks):
    phases = interpret(lambda: dsp.phasor([48_000 / 128] * lanes), np.zeros((500, 0)))
    assert (phases == (np.arange(500) % 128 / 128)[:, None]).all()


def test_loops_of_every_length_within_each_other():
    def effect(x):
        y = dsp.feedback(2)
        damped = dsp.onepole(dsp.delay(y, 70), 0.5)
        return y.define(x + 0.125 * damped + 0.25 * dsp.delay(y, 1)[::-1] - 0.25 * dsp.delay(y, 19))

    x, y, damped = noise(400, 2), np.zeros((500, 2)), 0
    for t in range(400):
        damped = 0.5 * damped + y[t - 70]
        y[t] = x[t] + 0.125 * damped + 0.25 * y[t - 1, ::-1] - 0.25 * y[t - 19]
    assert abs(interpret(effect, x) - y[:400]).max() < 1e-12


@pytest.mark.parametrize("taps", [5, 3000])
def test_convolution_is_numpys_also_around_a_nan(taps):
    x, response = noise(20_000), noise(taps)[:, 0]
    x[15_000] = np.nan
    expected = np.convolve(x[:, 0].astype(np.float64), response)[: len(x)]
    np.testing.assert_allclose(interpret(lambda x: dsp.convolve(x, response), x)[:, 0], expected, atol=1e-10)


def test_a_state_is_cleaned_at_the_next_tick():
    x = noise(600)
    x[10] = np.nan
    y = interpret(lambda x: dsp.onepole(x, 0.5), x)
    assert np.flatnonzero(np.isnan(y)).tolist() == list(range(10, ir.TICK))


def test_parameters_and_float32():
    x = noise(50)
    y = interpret(lambda x: x * dsp.param("gain", 1) + 0.1, x, params={"gain": 3}, dtype=np.float32)
    assert y.tobytes() == (x * np.float32(3) + np.float32(0.1)).tobytes()


def test_the_longest_memory_is_along_one_path():
    graph = dsp.compile(lambda x: dsp.delay(dsp.convolve(x, [1] * 11), 100) + dsp.delay(x, 70)).graph()
    assert reference.longest_memory(graph) == 110
