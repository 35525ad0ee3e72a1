"""What is timed: the five examples, and single blocks for which a package has a function."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fatsimd import dsp
from fatsimd.devtools.bench.audio import designs, packages
from fatsimd.devtools.bench.audio.sides import Sides
from fatsimd.devtools.examples import channel_strip, convolution, filter_bank, reverb, synthesizer


class Job(NamedTuple):
    effect: Callable[..., dsp.Signal]
    channels: int
    packages: Callable[[Any], Sides] | None  # from [channels, frames]
    design: Callable[[], designs.Design] | None = None  # if it is also written in C, Faust and numba


def _equalizer(x: dsp.Signal) -> dsp.Signal:
    for band, frequency, gain_db, q in channel_strip.BANDS.values():
        x = band(x, frequency, gain_db, q)
    return x


def _compressor(x: dsp.Signal) -> dsp.Signal:
    return dsp.compressor(
        x, channel_strip.THRESHOLD_DB, channel_strip.RATIO, channel_strip.ATTACK, channel_strip.RELEASE
    )


EXAMPLES = {
    "filter_bank": Job(filter_bank.effect, 1, packages.of_filter_bank, designs.of_filter_bank),
    "synthesizer": Job(synthesizer.effect, 0, None, designs.of_synthesizer),
    "reverb": Job(reverb.effect, 2, packages.of_reverb, designs.of_reverb),
    "channel_strip": Job(channel_strip.effect, 2, packages.of_channel_strip, designs.of_channel_strip),
    "convolution": Job(convolution.effect, 2, packages.of_convolution),
}
JOBS = EXAMPLES | {
    "equalizer": Job(_equalizer, 2, packages.of_equalizer),
    "fir": Job(lambda x: dsp.convolve(x, packages.TAPS), 2, packages.of_fir),
    "saturation": Job(lambda x: dsp.waveshaper(x, channel_strip.DRIVE_DB), 2, packages.of_saturation),
    "compressor": Job(_compressor, 2, packages.of_compressor),
    "ladder": Job(
        lambda x: dsp.ladder(x, packages.LADDER_HZ, packages.LADDER_RESONANCE), 2, packages.of_ladder
    ),
}
