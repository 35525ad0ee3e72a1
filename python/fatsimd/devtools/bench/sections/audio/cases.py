"""The cases: the five examples, and single blocks for which a Python package has a function."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fatsimd import dsp
from fatsimd.devtools.bench.sections.audio import coefficients, python_peers
from fatsimd.devtools.bench.sections.audio.implementations import Implementations
from fatsimd.devtools.examples import channel_strip, convolution, filter_bank, reverb, synthesizer


class Case(NamedTuple):
    effect: Callable[..., dsp.Signal]
    channels: int
    python_peers: Callable[[Any], Implementations] | None  # takes audio of [channels, frames]
    design: Callable[[], coefficients.Design] | None = None  # if it is also written in C, Faust and numba


def _equalizer(x: dsp.Signal) -> dsp.Signal:
    for band, frequency, gain_db, q in channel_strip.BANDS.values():
        x = band(x, frequency, gain_db, q)
    return x


def _compressor(x: dsp.Signal) -> dsp.Signal:
    return dsp.compressor(
        x, channel_strip.THRESHOLD_DB, channel_strip.RATIO, channel_strip.ATTACK, channel_strip.RELEASE
    )


EXAMPLES = {
    "filter_bank": Case(filter_bank.effect, 1, python_peers.of_filter_bank, coefficients.of_filter_bank),
    "synthesizer": Case(synthesizer.effect, 0, None, coefficients.of_synthesizer),
    "reverb": Case(reverb.effect, 2, python_peers.of_reverb, coefficients.of_reverb),
    "channel_strip": Case(
        channel_strip.effect, 2, python_peers.of_channel_strip, coefficients.of_channel_strip
    ),
    "convolution": Case(convolution.effect, 2, python_peers.of_convolution),
}
CASES = EXAMPLES | {
    "equalizer": Case(_equalizer, 2, python_peers.of_equalizer),
    "fir": Case(lambda x: dsp.convolve(x, python_peers.TAPS), 2, python_peers.of_fir),
    "saturation": Case(lambda x: dsp.waveshaper(x, channel_strip.DRIVE_DB), 2, python_peers.of_saturation),
    "compressor": Case(_compressor, 2, python_peers.of_compressor),
    "ladder": Case(
        lambda x: dsp.ladder(x, python_peers.LADDER_HZ, python_peers.LADDER_RESONANCE),
        2,
        python_peers.of_ladder,
    ),
}
