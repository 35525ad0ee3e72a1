"""The examples' coefficients for the peers, from the textbooks' formulas and without fatsimd.dsp."""

import math
from typing import Any

import numpy as np

from fatsimd.devtools.examples import channel_strip, filter_bank, reverb, synthesizer
from fatsimd.dsp.library import reverbs

RATE = 48_000

Design = dict[str, Any]  # an example's constants by name: integers, and float32 numbers or arrays


def _rounded(**values: Any) -> Design:
    return {
        name: value if isinstance(value, int) else np.asarray(value, np.float32)[()]
        for name, value in values.items()
    }


def _gain(db: Any) -> Any:
    return 10 ** (np.asarray(db) / 20)


def _pole(seconds: float, remains: float = 1 / math.e) -> float:
    return math.pow(remains, 1 / (seconds * RATE))


def section(kind: str, frequency: float, gain_db: float, q: float) -> list[float]:
    """b0, b1, b2, a1 and a2, by Bristow-Johnson's formulas."""
    angle, a = 2 * math.pi * frequency / RATE, 10 ** (gain_db / 40)
    cos, alpha = math.cos(angle), math.sin(angle) / (2 * q)

    def shelf(cos: float, turn: int) -> np.ndarray[Any, Any]:
        middle, slope = a + 1 - (a - 1) * cos, 2 * math.sqrt(a) * alpha
        return np.array([middle + slope, 2 * turn * (a - 1 - (a + 1) * cos), middle - slope])

    poles = [1 + alpha, -2 * cos, 1 - alpha]
    forms: dict[str, Any] = {
        "highpass": ([(1 + cos) / 2, -1 - cos, (1 + cos) / 2], poles),
        "bandpass": ([alpha, 0, -alpha], poles),
        "peak": ([1 + alpha * a, -2 * cos, 1 - alpha * a], [1 + alpha / a, -2 * cos, 1 - alpha / a]),
        "low_shelf": (a * shelf(cos, 1), shelf(-cos, -1)),
        "high_shelf": (a * shelf(-cos, -1), shelf(cos, 1)),
    }
    above, below = forms[kind]
    return [value / below[0] for value in (*above, *below[1:])]


def _columns(sections: list[list[float]]) -> Design:
    return dict(zip(("b0", "b1", "b2", "a1", "a2"), np.transpose(sections), strict=True))


def of_filter_bank() -> Design:
    centres = [440 * 2 ** ((note - 69) / 12) for note in filter_bank.NOTES]
    sections = [section("bandpass", centre, 0, filter_bank.Q) for centre in centres]
    return _rounded(bands=len(centres), **_columns(sections), gains=_gain(filter_bank.GAINS_DB))


def of_synthesizer() -> Design:
    pitches, turns = np.array(synthesizer.PITCHES), np.array(synthesizer.POSITIONS) * np.pi / 4
    g, loop = np.tan(np.pi * pitches * synthesizer.BRIGHTNESS / RATE), 4 * synthesizer.RESONANCE
    gains = g / (1 + g)
    attack, decay, sustain, release = synthesizer.ADSR
    return _rounded(
        voices=len(pitches),
        steps=pitches / RATE,
        periods=RATE / pitches,
        beats=np.divide(synthesizer.TEMPOS, RATE),
        gains=gains,
        keeps=1 - gains,
        resonances=loop * (1 - gains),
        scales=1 / (1 + loop * gains**4),
        attack=float(round(attack * RATE)),
        decay=_pole(decay, 1e-3),
        sustain=sustain,
        release=_pole(release, 1e-3),
        lefts=synthesizer.LEVEL * np.cos(np.pi / 4 + turns),
        rights=synthesizer.LEVEL * np.sin(np.pi / 4 + turns),
    )


def of_reverb() -> Design:
    lengths = np.array(reverbs.line_lengths(RATE, 1))
    low, high = (_pole(reverb.RT60 * share, 1e-3) ** lengths for share in (1, 1 - reverb.DAMPING))
    poles = (low - high) / (low + high)
    feed = math.sqrt((1 - _pole(reverb.RT60, 1e-6) ** lengths.mean()) * 2 / len(lengths))
    return _rounded(
        lines=len(lengths),
        lengths=lengths,
        poles=poles,
        gains=low * (1 - poles) / math.sqrt(len(lengths)),
        feeds=[-feed if line in reverbs.NEGATED else feed for line in range(len(lengths))],
        mix=reverb.MIX,
    )


def equalizer_sections() -> list[list[float]]:
    return [section(band.__name__, *settings) for band, *settings in channel_strip.BANDS.values()]


def of_channel_strip() -> Design:
    sections = [section("highpass", channel_strip.RUMBLE_HZ, 0, math.sqrt(0.5)), *equalizer_sections()]
    return _rounded(
        sections=len(sections),
        **_columns(sections),
        threshold=math.log(_gain(channel_strip.THRESHOLD_DB)),  # in nepers, which saves two products
        slope=1 - 1 / channel_strip.RATIO,
        attack=_pole(channel_strip.ATTACK),
        release=_pole(channel_strip.RELEASE),
        drive=_gain(channel_strip.DRIVE_DB),
        ceiling=_gain(channel_strip.CEILING_DB),
        recovery=_pole(channel_strip.RECOVERY),
        window=round(channel_strip.LOOKAHEAD * RATE) + 1,
    )
