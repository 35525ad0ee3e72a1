"""The cases, with their peers among Python's packages. Each peer gets float32 in the layout it prefers.

They are the five examples, and single blocks for which a package has a function.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fatsimd import dsp
from fatsimd.devtools.bench.sections.audio import coefficients, numba_loops
from fatsimd.devtools.bench.sections.audio.coefficients import RATE, Design
from fatsimd.devtools.bench.sections.audio.implementations import Implementation, Implementations, of_call
from fatsimd.devtools.examples import channel_strip, convolution, filter_bank, reverb, synthesizer

TAPS = (np.hanning(65) * np.sinc(np.arange(-32, 33) / 4) / 4).astype(np.float32)
LADDER_HZ, LADDER_RESONANCE = 1000.0, 0.5


def _using(module: str, make: Callable[[Any], Implementation]) -> Implementation | str:
    try:
        imported = importlib.import_module(module)
    except ImportError:
        return "it is not installed"
    return make(imported)


def of_numba(name: str, design: Design, audio: Any, outputs: int) -> Implementation | str:
    out = np.empty((len(audio), outputs), np.float32)

    def make(numba: Any) -> Implementation:
        loop = numba.njit(fastmath=True, error_model="numpy", cache=True)(getattr(numba_loops, name))
        return of_call(lambda: loop(audio, out, **design), lambda _: out)

    return _using("numba", make)


def _scipy(call: Callable[[Any], Any]) -> Implementation | str:
    return _using("scipy.signal", lambda signal: of_call(lambda: call(signal), np.transpose))


def _pedalboard(
    planar: Any, plugins: Callable[[Any], list[Any]], scale: float | None = None
) -> Implementation | str:
    """With `scale`, which undoes a gain that pedalboard adds, the output is compared with fatsimd's."""

    def make(pedalboard: Any) -> Implementation:
        board = pedalboard.Pedalboard(plugins(pedalboard))
        return of_call(lambda: board(planar, RATE, reset=False), (lambda y: scale * y.T) if scale else None)

    return _using("pedalboard", make)


def _sos(sections: Any) -> Any:
    return np.insert(sections, 3, 1, axis=-1).astype(np.float32)


def _bands(pedalboard: Any) -> list[Any]:
    kinds = {"low_shelf": "LowShelfFilter", "peak": "PeakFilter", "high_shelf": "HighShelfFilter"}
    return [
        getattr(pedalboard, kinds[band.__name__])(*settings)
        for band, *settings in channel_strip.BANDS.values()
    ]


def _compressor(pedalboard: Any) -> Any:
    return pedalboard.Compressor(
        channel_strip.THRESHOLD_DB,
        channel_strip.RATIO,
        1e3 * channel_strip.ATTACK,
        1e3 * channel_strip.RELEASE,
    )


def of_filter_bank(planar: Any) -> Implementations:
    design = coefficients.of_filter_bank()
    sections = _sos(np.transpose([design[name] for name in ("b0", "b1", "b2", "a1", "a2")]))
    bank = np.repeat(sections[:, None], 2, axis=1)
    bank[:, 1, :3] *= design["gains"][:, None]
    return {"SciPy": _scipy(lambda signal: sum(signal.sosfilt(band, planar) for band in bank))}


def of_reverb(planar: Any) -> Implementations:
    return {"pedalboard": _pedalboard(planar, lambda pedalboard: [pedalboard.Reverb(wet_level=reverb.MIX)])}


def of_channel_strip(planar: Any) -> Implementations:
    def plugins(pedalboard: Any) -> list[Any]:
        return [
            pedalboard.HighpassFilter(channel_strip.RUMBLE_HZ),
            *_bands(pedalboard),
            _compressor(pedalboard),
            pedalboard.Distortion(channel_strip.DRIVE_DB),
            pedalboard.Limiter(channel_strip.CEILING_DB, 1e3 * channel_strip.RECOVERY),
        ]

    return {"pedalboard": _pedalboard(planar, plugins)}


def of_convolution(planar: Any) -> Implementations:
    """SciPy and NumPy transform the whole clip at once, so they cannot stream. NumPy keeps the response's
    spectrum, as fatsimd does."""
    response, frames = np.ascontiguousarray(convolution.response(RATE).T), planar.shape[1]
    size = -(-(frames + response.shape[1]) // (1 << 15)) << 15
    spectrum = np.fft.rfft(response, size)
    loudness = 8 * float(np.linalg.norm(response, axis=1).max())  # by which pedalboard divides a response
    return {
        "SciPy": _scipy(lambda signal: signal.oaconvolve(planar, response, axes=1)[:, :frames]),
        "NumPy": of_call(
            lambda: np.fft.irfft(np.fft.rfft(planar, size) * spectrum)[:, :frames], np.transpose
        ),
        "pedalboard": _pedalboard(
            planar, lambda pedalboard: [pedalboard.Convolution(response, sample_rate=RATE)], loudness
        ),
    }


def of_equalizer(planar: Any) -> Implementations:
    sos = _sos(coefficients.equalizer_sections())
    return {
        "SciPy": _scipy(lambda signal: signal.sosfilt(sos, planar)),
        "pedalboard": _pedalboard(planar, _bands, 1),
    }


def of_fir(planar: Any) -> Implementations:
    frames = planar.shape[1]
    return {
        "SciPy": _scipy(lambda signal: signal.oaconvolve(planar, TAPS[None], axes=1)[:, :frames]),
        "NumPy": of_call(lambda: [np.convolve(row, TAPS)[:frames] for row in planar], np.transpose),
    }


def of_saturation(planar: Any) -> Implementations:
    drive, out = np.float32(10 ** (channel_strip.DRIVE_DB / 20)), np.empty_like(planar)
    return {
        "NumPy": of_call(lambda: np.tanh(np.multiply(planar, drive, out), out), np.transpose),
        "pedalboard": _pedalboard(
            planar, lambda pedalboard: [pedalboard.Distortion(channel_strip.DRIVE_DB)], 1
        ),
    }


def of_compressor(planar: Any) -> Implementations:
    return {"pedalboard": _pedalboard(planar, lambda pedalboard: [_compressor(pedalboard)])}


def of_ladder(planar: Any) -> Implementations:
    def plugins(pedalboard: Any) -> list[Any]:
        return [pedalboard.LadderFilter(pedalboard.LadderFilter.Mode.LPF24, LADDER_HZ, LADDER_RESONANCE)]

    return {"pedalboard": _pedalboard(planar, plugins)}


class Case(NamedTuple):
    effect: Callable[..., dsp.Signal]
    channels: int
    python_peers: Callable[[Any], Implementations] | None  # takes audio of [channels, frames]
    design: Callable[[], coefficients.Design] | None = None  # if it is also written in C, Faust and numba


def _equalizer(x: dsp.Signal) -> dsp.Signal:
    for band, frequency, gain_db, q in channel_strip.BANDS.values():
        x = band(x, frequency, gain_db, q)
    return x


def _compress(x: dsp.Signal) -> dsp.Signal:
    return dsp.compressor(
        x, channel_strip.THRESHOLD_DB, channel_strip.RATIO, channel_strip.ATTACK, channel_strip.RELEASE
    )


EXAMPLES = {
    "filter_bank": Case(filter_bank.effect, 1, of_filter_bank, coefficients.of_filter_bank),
    "synthesizer": Case(synthesizer.effect, 0, None, coefficients.of_synthesizer),
    "reverb": Case(reverb.effect, 2, of_reverb, coefficients.of_reverb),
    "channel_strip": Case(channel_strip.effect, 2, of_channel_strip, coefficients.of_channel_strip),
    "convolution": Case(convolution.effect, 2, of_convolution),
}
CASES = EXAMPLES | {
    "equalizer": Case(_equalizer, 2, of_equalizer),
    "fir": Case(lambda x: dsp.convolve(x, TAPS), 2, of_fir),
    "saturation": Case(lambda x: dsp.waveshaper(x, channel_strip.DRIVE_DB), 2, of_saturation),
    "compressor": Case(_compress, 2, of_compressor),
    "ladder": Case(
        lambda x: dsp.ladder(x, LADDER_HZ, LADDER_RESONANCE),
        2,
        of_ladder,
    ),
}
