"""The five examples, with the faults that other audio software has had."""

import functools

import numpy as np
import pytest

import children
import needs
from fatsimd import dsp
from fatsimd.devtools.bench.sections.audio.cases import EXAMPLES
from fatsimd.devtools.bench.sections.audio.runner import clip

EFFECTS = [name for name, case in EXAMPLES.items() if case.channels]


@functools.cache
def program(name):
    return dsp.compile(EXAMPLES[name].effect, channels=EXAMPLES[name].channels)


def play(stream, sizes, frames=9000):
    audio, edges = clip(frames, stream.channels), np.cumsum(np.resize(sizes, frames))
    blocks = np.split(audio, edges[edges < frames])
    return b"".join(stream.process(block if stream.channels else len(block)).tobytes() for block in blocks)


@pytest.mark.parametrize("name", EXAMPLES)
def test_block_sizes_and_reset_change_no_bit(name):
    expected, stream = play(program(name).stream(), [9000]), program(name).stream()
    assert np.frombuffer(expected, np.float32).std() > 0.01
    for sizes in [1], [64], [1000], [1, 255, 3, 2048, 0, 17]:
        assert play(stream, sizes) == expected
        stream.set(**{key: np.full(len(p.default), p.high) for key, p in program(name).parameters.items()})
        play(stream, [100], 300)
        stream.reset()


@pytest.mark.parametrize("name", EFFECTS)
def test_a_tail_ends_in_zeros_and_is_never_subnormal(name):
    y = abs(program(name).render(clip(4800, EXAMPLES[name].channels) * 2**-40, tail=5 * 48_000, threads=1))
    assert y[4800:5000].any() and not y[-1000:].any()
    assert not ((y > 0) & (y < np.finfo(np.float32).tiny)).any()


@pytest.mark.parametrize("name", EFFECTS)
def test_a_nan_is_reported_and_passes(name):
    audio, stream = clip(3 * 48_000, EXAMPLES[name].channels), program(name).stream()
    audio[1000, 0] = np.nan
    with pytest.warns(RuntimeWarning, match="1 input"):
        y = stream.process(audio)
    assert stream.faults.inputs == 1 and np.isfinite(y[-12_000:]).all() and y[-12_000:].std() > 0.01


def test_two_frames_of_two_channels_are_never_guessed():
    y = dsp.compile(lambda x: dsp.delay(x, 1)).render(np.float32([[1, 2], [3, 4]]))
    assert y.tolist() == [[0, 0], [1, 2]]


def test_int16_is_scaled():
    assert dsp.compile(lambda x: x).render(np.int16([-32768, 16384])).tolist() == [-1, 0.5]


def test_the_demo_writes_a_limited_piece(tmp_path):
    wavfile = needs.module("scipy.io.wavfile")
    children.output(children.COMMAND[0], needs.ROOT / "examples/dsp/demo.py", tmp_path / "demo.wav")
    rate, y = wavfile.read(tmp_path / "demo.wav")
    assert (rate, y.shape) == (48_000, (6 * rate, 2)) and 0.1 < abs(y).max() / 32768 <= 10 ** (-3 / 20)
