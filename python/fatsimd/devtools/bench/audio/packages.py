"""The peers that are Python packages. Each gets float32, laid out as it likes it."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fatsimd.devtools.bench.audio import designs, loops
from fatsimd.devtools.bench.audio.designs import RATE, Design
from fatsimd.devtools.bench.audio.sides import Side, Sides, of_call
from fatsimd.devtools.examples import channel_strip as strip
from fatsimd.devtools.examples import convolution, reverb

TAPS = (np.hanning(65) * np.sinc(np.arange(-32, 33) / 4) / 4).astype(np.float32)
LADDER_HZ, LADDER_RESONANCE = 1000.0, 0.5


def _using(module: str, make: Callable[[Any], Side]) -> Side | str:
    try:
        imported = importlib.import_module(module)
    except ImportError:
        return "it is not installed"
    return make(imported)


def numba_side(name: str, design: Design, audio: Any, outputs: int) -> Side | str:
    out = np.empty((len(audio), outputs), np.float32)

    def make(numba: Any) -> Side:
        loop = numba.njit(fastmath=True, error_model="numpy", cache=True)(getattr(loops, name))
        return of_call(lambda: loop(audio, out, **design), lambda _: out)

    return _using("numba", make)


def _scipy(call: Callable[[Any], Any]) -> Side | str:
    return _using("scipy.signal", lambda signal: of_call(lambda: call(signal), np.transpose))


def _pedalboard(planar: Any, plugins: Callable[[Any], list[Any]], scale: float | None = None) -> Side | str:
    """With `scale`, which undoes a gain of its own, its output is to be ours."""

    def make(pedalboard: Any) -> Side:
        board = pedalboard.Pedalboard(plugins(pedalboard))
        return of_call(lambda: board(planar, RATE, reset=False), (lambda y: scale * y.T) if scale else None)

    return _using("pedalboard", make)


def _sos(sections: Any) -> Any:
    return np.insert(sections, 3, 1, axis=-1).astype(np.float32)


def _bands(pedalboard: Any) -> list[Any]:
    kinds = {"low_shelf": "LowShelfFilter", "peak": "PeakFilter", "high_shelf": "HighShelfFilter"}
    return [getattr(pedalboard, kinds[band.__name__])(*settings) for band, *settings in strip.BANDS.values()]


def _compressor(pedalboard: Any) -> Any:
    return pedalboard.Compressor(strip.THRESHOLD_DB, strip.RATIO, 1e3 * strip.ATTACK, 1e3 * strip.RELEASE)


def of_filter_bank(planar: Any) -> Sides:
    design = designs.of_filter_bank()
    sections = _sos(np.transpose([design[name] for name in ("b0", "b1", "b2", "a1", "a2")]))
    bank = np.repeat(sections[:, None], 2, axis=1)
    bank[:, 1, :3] *= design["gains"][:, None]
    return {"SciPy": _scipy(lambda signal: sum(signal.sosfilt(band, planar) for band in bank))}


def of_reverb(planar: Any) -> Sides:
    return {"pedalboard": _pedalboard(planar, lambda pedalboard: [pedalboard.Reverb(wet_level=reverb.MIX)])}


def of_channel_strip(planar: Any) -> Sides:
    def plugins(pedalboard: Any) -> list[Any]:
        return [
            pedalboard.HighpassFilter(strip.RUMBLE_HZ),
            *_bands(pedalboard),
            _compressor(pedalboard),
            pedalboard.Distortion(strip.DRIVE_DB),
            pedalboard.Limiter(strip.CEILING_DB, 1e3 * strip.RECOVERY),
        ]

    return {"pedalboard": _pedalboard(planar, plugins)}


def of_convolution(planar: Any) -> Sides:
    """SciPy and NumPy transform the whole clip at once, so they cannot stream. NumPy keeps the response's
    spectrum, as we do."""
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


def of_equalizer(planar: Any) -> Sides:
    sos = _sos(designs.equalizer_sections())
    return {
        "SciPy": _scipy(lambda signal: signal.sosfilt(sos, planar)),
        "pedalboard": _pedalboard(planar, _bands, 1),
    }


def of_fir(planar: Any) -> Sides:
    frames = planar.shape[1]
    return {
        "SciPy": _scipy(lambda signal: signal.oaconvolve(planar, TAPS[None], axes=1)[:, :frames]),
        "NumPy": of_call(lambda: [np.convolve(row, TAPS)[:frames] for row in planar], np.transpose),
    }


def of_saturation(planar: Any) -> Sides:
    drive, out = np.float32(10 ** (strip.DRIVE_DB / 20)), np.empty_like(planar)
    return {
        "NumPy": of_call(lambda: np.tanh(np.multiply(planar, drive, out), out), np.transpose),
        "pedalboard": _pedalboard(planar, lambda pedalboard: [pedalboard.Distortion(strip.DRIVE_DB)], 1),
    }


def of_compressor(planar: Any) -> Sides:
    return {"pedalboard": _pedalboard(planar, lambda pedalboard: [_compressor(pedalboard)])}


def of_ladder(planar: Any) -> Sides:
    def plugins(pedalboard: Any) -> list[Any]:
        return [pedalboard.LadderFilter(pedalboard.LadderFilter.Mode.LPF24, LADDER_HZ, LADDER_RESONANCE)]

    return {"pedalboard": _pedalboard(planar, plugins)}
