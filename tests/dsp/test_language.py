"""Each primitive against NumPy or SciPy in float64, and the errors of the language."""

import math
import operator

import numpy as np
import pytest

import fatsimd
import needs
from fatsimd import dsp
from fatsimd.dsp.library import recurrences

NOISE = np.random.default_rng(0).uniform(-1, 1, (1500, 2)).astype(np.float32)
MONO = np.ascontiguousarray(NOISE[:, 0])


def render(function, audio=MONO, **options):
    return dsp.compile(function, 48_000).render(audio, **options)


def shifted(x, samples):
    return np.concatenate([np.zeros_like(x[:samples]), x[: len(x) - samples]])


@pytest.mark.parametrize(
    ("function", "oracle", "low", "high", "relative", "absolute"),
    [
        (dsp.exp, np.exp, -87, 88, 3e-7, 0),
        (dsp.exp2, np.exp2, -10, 10, 1e-6, 0),
        (dsp.log, np.log, 1e-6, 4, 3e-7, 0),
        (dsp.log2, np.log2, 1, 1e30, 3e-7, 0),
        (dsp.log10, np.log10, 0.5, 2, 4e-7, 0),
        (dsp.sin, np.sin, -1000, 1000, 0, 6e-7),
        (dsp.sin, np.sin, -0.1, 0.1, 3e-7, 0),
        (dsp.cos, np.cos, -1000, 1000, 0, 6e-7),
        (dsp.tan, np.tan, -1.4, 1.4, 2e-6, 0),
        (dsp.sin_turns, lambda x: np.sin(2 * np.pi * x), -9, 9, 0, 3e-7),
        (dsp.tanh, np.tanh, -12, 12, 4e-7, 0),
        (dsp.sqrt, np.sqrt, 0, 9, 6e-8, 0),
        (dsp.floor, np.floor, -9, 9, 0, 0),
        (lambda x: x**-3 + x**0 + x**0.5, lambda x: x**-3 + 1 + x**0.5, 1, 9, 3e-7, 0),
        (lambda x: x**1.7 + 10**x, lambda x: x**1.7 + 10**x, 0.1, 2, 1e-6, 0),
        (lambda x: x % 2 + x // 4, lambda x: x % 2 + x // 4, -9, 9, 0, 3e-7),
    ],
)
def test_math_functions(function, oracle, low, high, relative, absolute):
    x = np.linspace(low, high, 40_000, dtype=np.float32)
    np.testing.assert_allclose(render(function, x), oracle(x.astype(float)), relative, absolute)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sin", "cos", "sqrt"])
def test_math_functions_at_their_edges(name):
    x = np.array([np.nan, np.inf, -np.inf, 0], np.float32)
    np.testing.assert_array_equal(render(getattr(dsp, name), x), getattr(np, name)(x))


def test_sine_never_exceeds_one():
    assert render(dsp.sin_turns, np.linspace(0.249, 0.251, 140_000, dtype=np.float32)).max() == 1


def test_comparisons_select_switch_and_table():
    def effect(x):
        inside = (x > -0.5) & (x <= 0.5) | (x == 0)
        return [
            dsp.select(~inside, +x, -x),
            dsp.switch(4 * x, x, 2, x != 1),
            dsp.switch(4 * x, 5, 6, 7),
            dsp.table([1, 4, 2], 4 * x, interpolate=True),
        ]

    case = np.clip(np.floor(4 * MONO), 0, 2).astype(int)
    expected = [
        np.where(abs(MONO) > 0.5, MONO, -MONO),
        np.choose(case, [MONO, 2, 1]),
        5 + case,
        np.interp(4 * MONO, [0, 1, 2], [1, 4, 2]),
    ]
    np.testing.assert_allclose(render(effect), np.transpose(expected), 1e-6)


@pytest.mark.parametrize("lanes", [2, 3, 8, 24, 32, 70])
def test_lanes_are_broadcast_picked_and_summed(lanes):
    gains = np.arange(1, lanes + 1)
    y = render(lambda x: [gains * x, dsp.sum(gains * x), (x * gains)[-1]])
    np.testing.assert_allclose(y, np.outer(MONO, [*gains, gains.sum(), lanes]), 1e-6)
    assert (render(lambda x: x[::-1], y) == y[:, ::-1]).all()


def test_numpy_values_on_the_left():
    two = np.float64(2)
    y = render(lambda x: [two - x, two / x, two**x, two + x, np.array([1, 5]) < x, two >= x], [4.0])
    np.testing.assert_allclose(y, [[-2, 0.5, 16, 6, 1, 0, 0]], 1e-6)


def test_delays():
    y = render(lambda x: [dsp.delay(x, [1, 700]), dsp.delay(x, 2.25), dsp.delay(x, 20 + 30 * x, longest=40)])
    assert (y[:, 0] == shifted(MONO, 1)).all() and (y[:, 1] == shifted(MONO, 700)).all()
    for found, delay in zip(y.T[2:], (2.25, np.clip(20 + 30 * MONO, 0, 40)), strict=True):
        expected = np.interp(np.arange(1500) - delay, np.arange(-1, 1500), [0, *MONO])
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("samples", [1, 2, 8, 9, 100, 300])
def test_feedback_of_any_length(samples):
    def comb(x):
        y = dsp.feedback(x.lanes)
        return y.define(x - dsp.delay(y, samples) / 2)

    expected = needs.module("scipy.signal").lfilter([1], [1, *[0] * (samples - 1), 0.5], NOISE, axis=0)
    np.testing.assert_allclose(render(comb, NOISE), expected, atol=1e-6)


def test_a_delay_takes_fractional_bounds_and_a_list_of_signals():
    y = render(lambda x: dsp.delay(x, [9 * x, 4], shortest=1.5, longest=0.0001 * dsp.sample_rate()))
    for found, delay in zip(y.T, (np.clip(9 * MONO, 1.5, 4.8), 4), strict=True):
        expected = np.interp(np.arange(1500) - delay, np.arange(-1, 1500), [0, *MONO])
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_one_sample_loop_that_also_goes_through_a_delay_which_can_be_zero():
    def flanger(x):
        y = dsp.feedback()
        last = dsp.delay(y)
        return y.define(x + last / 2 + dsp.delay(last, 3 * (x > 0), longest=3) / 4)

    expected = np.zeros(1504)
    for t, x in enumerate(MONO):
        expected[t] = x + expected[t - 1] / 2 + expected[t - 1 - 3 * int(x > 0)] / 4
    np.testing.assert_allclose(render(flanger), expected[:1500], atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x ** np.array([2, 3]),
        lambda x: abs(x) ** [2, 2.5],
        lambda x: 1 % (x + 3),
        lambda x: np.array([5, 7]) // (x + 3),
    ],
)
def test_operators_are_numpys(function):
    np.testing.assert_allclose(render(function, NOISE), function(NOISE.astype(np.float64)), atol=1e-6)


def test_feedback_across_channels():
    def crossed(x):
        y = dsp.feedback(2)
        return y.define(x + 0.5 * dsp.delay(y)[::-1])

    expected = NOISE.astype(float)
    for n in range(1, len(expected)):
        expected[n] += 0.5 * expected[n - 1, ::-1]
    np.testing.assert_allclose(render(crossed, NOISE), expected, atol=1e-6)


@pytest.mark.parametrize("taps", [1, 128, 129, 1600, 13_000, 140_000])
def test_convolution(taps):
    rng = np.random.default_rng(taps)
    response, x = rng.normal(0, taps**-0.5, (taps, 2)), rng.uniform(-1, 1, taps + 900).astype(np.float32)
    expected = needs.module("scipy.signal").fftconvolve(x[:, None].astype(float), response, axes=0)
    np.testing.assert_allclose(render(lambda x: dsp.convolve(x, response), x), expected[: len(x)], atol=3e-6)


def test_sosfilt_keeps_a_filter_whose_first_gain_is_tiny():
    scipy = needs.module("scipy.signal")
    sos = scipy.butter(20, 600, fs=48_000, output="sos")
    assert sos[0, 0] < 1e-28
    np.testing.assert_allclose(
        render(lambda x: dsp.sosfilt(sos, x), NOISE), scipy.sosfilt(sos, NOISE, axis=0), atol=5e-5
    )


def test_state_variable_and_ladder_are_the_bilinear_filters():
    scipy, g = needs.module("scipy.signal"), 0.2
    a1, gain = 1 / (1 + g * (g + 0.5)), g / (1 + g)

    def effect(x):
        ladder = recurrences.four_poles(x / 1000, gain, 1 - gain, 2 * (1 - gain), 1 / (1 + 2 * gain**4))
        return [*recurrences.state_variable(x, a1, g * a1, g * g * a1), ladder * 1000]

    analog = ([1], [1, 0.5, 1]), ([1, 0], [1, 0.5, 1]), ([1], [1, 4, 6, 4, 3])
    expected = [scipy.lfilter(*scipy.bilinear(b, a, 0.5 / g), MONO) for b, a in analog]
    np.testing.assert_allclose(render(effect), np.transpose(expected), atol=2e-6)


def test_the_saw_has_less_aliasing_than_a_ramp():
    y = dsp.compile(lambda: [dsp.saw(1410), 2 * dsp.phasor(1410) - 1]).render(4800)
    power = abs(np.fft.rfft(y, axis=0)) ** 2
    assert power.argmax(axis=0).tolist() == [141, 141]
    power[::141] = 0
    assert power[:, 0].sum() < power[:, 1].sum() / 20


def test_noise_is_white_uniform_and_seeded():
    y = dsp.compile(lambda: [dsp.noise(), dsp.noise(), dsp.noise(1, 2), dsp.noise(1)]).render(50_000)
    assert (y[:, 2] == y[:, 4]).all()
    columns = np.hstack([y[1:, :4], y[:-1, :4]])
    assert abs(np.corrcoef(columns.T) - np.eye(8)).max() < 0.02
    assert abs(np.sort(y[:, 0]) - np.linspace(-1, 1, len(y))).max() < 0.02


def test_parallel_paths_are_aligned():
    def effect(x):
        late = dsp.latency(dsp.delay(x, 100), 100)
        return dsp.onepole(dsp.latency(dsp.delay(late, 7), 7), 0) + late + dsp.param("dry", 2) * x

    program = dsp.compile(effect)
    assert program.latency == program.stream().latency == 107
    assert (program.render(MONO) == 4 * MONO).all()
    assert (program.stream().process(MONO) == shifted(4 * MONO, 107)).all()
    assert (program.render(MONO, tail=9) == [*4 * MONO, *[0] * 9]).all()


def no_delay(x):
    y = dsp.feedback()
    return y.define(x + y / 2)


def late_in_a_loop(x):
    y = dsp.feedback()
    return y.define(x + dsp.latency(dsp.delay(y), 1))


@pytest.mark.parametrize(
    ("function", "message", "line"),
    [
        (lambda x: x if x > 0 else -x, "dsp.select", "x if x > 0"),
        (no_delay, "has no delay", "y.define(x + y / 2)"),
        (late_in_a_loop, "inside a feedback loop", "dsp.latency"),
        (lambda x: x + dsp.feedback(), "never defined", "dsp.feedback()"),
        (lambda x: dsp.feedback().define(x).define(x), "already defined", "define"),
        (lambda x: dsp.feedback().define([x, x, x]), r"dsp.feedback\(3\)", "define"),
        (lambda x: math.sin(x), "dsp.sin", "math.sin"),
        (lambda x: np.tanh(x), "dsp.tanh", "np.tanh"),
        (lambda x: np.clip(x, -1, 1), "not an array", "np.clip"),
        (lambda x: needs.module("scipy.signal").lfilter([1], [1, 1], x), "not an array", "lfilter"),
        (lambda x: round(x), "dsp.floor", "round"),
        (lambda x: operator.setitem(x, 0, 1), "cannot be changed", "setitem"),
        (lambda x: dsp.feedback(x), "x.lanes", "feedback"),
        (lambda x: x + dsp.latency(dsp.latency(x, 1 << 24), 1), "adds up", "latency"),
        (lambda x: np.asarray(x), "not an array", "asarray"),
        (lambda x: x * [1, 2, 3] * [1, 2], "2 and 3 lanes", "[1, 2, 3]"),
        (lambda x: x[5], "dsp.delay", "x[5]"),
        (lambda x: x * "loud", "real numbers", "loud"),
        (lambda x: x * np.ones((2, 2)), "shape", "ones"),
        (lambda x: dsp.delay(x, -1), "from 0 to", "-1"),
        (lambda x: dsp.delay(x, x), "longest", "delay"),
        (lambda x: dsp.latency(x, 1.5), "whole number", "1.5"),
        (lambda x: dsp.param("a b", 0), "identifier", "a b"),
        (lambda x: dsp.param("a", 2, 0, 1), "from 0 to 1", "param"),
        (lambda x: dsp.param("a", 0) + dsp.param("a", 1), "other settings", "param"),
        (lambda x: dsp.convolve(x, [math.nan]), "NaN", "convolve"),
        (lambda x: dsp.sosfilt([1, 2], x), "sections, 6", "sosfilt"),
        (lambda x: dsp.sosfilt([1, 0, 0, 0, 0, 0], x), "a0", "sosfilt"),
        (lambda x: dsp.switch(x), "one case", "switch"),
        (lambda x: dsp.stack([]), "nothing to stack", "stack"),
        (lambda x: x * np.ones(5000), "4096", "5000"),
        (lambda x: None, "returns nothing", "None"),
    ],
)
def test_errors_show_the_users_line(function, message, line):
    with pytest.raises(fatsimd.Error, match=message) as caught:
        dsp.compile(function)
    first, source = str(caught.value).splitlines()
    assert first.startswith(f"{__file__}:") and line in source


def test_signals_do_not_outlive_their_trace():
    kept = []
    dsp.compile(lambda x: kept.append(x) or x)
    with pytest.raises(dsp.ProgramError, match="another call"):
        dsp.compile(lambda x: x + kept[0])
    with pytest.raises(dsp.ProgramError, match=r"only while dsp\.compile"):
        kept[0] * 2


def test_a_stereo_only_function_compiles_for_two_channels():
    def mid(x):
        left, right = x
        return left + right

    program = dsp.compile(mid)
    assert program.channels == 2 and (program.render(NOISE) == NOISE.sum(axis=1, keepdims=True)).all()
    with pytest.raises(dsp.ProgramError, match="1 channel"):
        program.render(MONO)
