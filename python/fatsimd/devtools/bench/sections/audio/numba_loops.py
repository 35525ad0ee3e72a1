"""The examples as loops for numba. Bands and voices are the inner loop, without branches, so that LLVM can
vectorize it. Every constant is a float32, since one Python float would make all of the arithmetic double."""

import math
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
Float: TypeAlias = Any

_ZERO, _HALF, _ONE, _KNEE, _CUBIC, _QUIET = map(np.float32, (0, 0.5, 1, 1.5, 4 / 27, 1e-10))
_RING = 4096


def filter_bank(
    x: Array, out: Array, bands: int, b0: Array, b1: Array, b2: Array, a1: Array, a2: Array, gains: Array
) -> None:
    s1, s2 = np.zeros(bands, np.float32), np.zeros(bands, np.float32)
    t1, t2 = np.zeros(bands, np.float32), np.zeros(bands, np.float32)
    for n in range(len(out)):
        sample, total = x[n, 0], _ZERO
        for i in range(bands):
            y = b0[i] * sample + s1[i]
            s1[i], s2[i] = b1[i] * sample + s2[i] - a1[i] * y, b2[i] * sample - a2[i] * y
            z = b0[i] * y + t1[i]
            t1[i], t2[i] = b1[i] * y + t2[i] - a1[i] * z, b2[i] * y - a2[i] * z
            total += z * gains[i]
        out[n, 0] = total


def synthesizer(
    _: Array,
    out: Array,
    voices: int,
    steps: Array,
    periods: Array,
    beats: Array,
    gains: Array,
    keeps: Array,
    resonances: Array,
    scales: Array,
    attack: Float,
    decay: Float,
    sustain: Float,
    release: Float,
    lefts: Array,
    rights: Array,
) -> None:
    phases, bars = np.zeros(voices, np.float32), np.zeros(voices, np.float32)
    ages, levels = np.zeros(voices, np.float32), np.zeros(voices, np.float32)
    s0, s1 = np.zeros(voices, np.float32), np.zeros(voices, np.float32)
    s2, s3 = np.zeros(voices, np.float32), np.zeros(voices, np.float32)
    tones = np.zeros(voices, np.float32)
    for n in range(len(out)):
        for i in range(voices):
            phase = phases[i]
            phases[i] = phase + steps[i] - np.floor(phase + steps[i])
            after = max(_ONE - phase * periods[i], _ZERO)
            before = max(_ONE - (_ONE - phase) * periods[i], _ZERO)
            tones[i] = phase + phase - _ONE + after * after - before * before
        for i in range(voices):
            g, keep = gains[i], keeps[i]
            y = (tones[i] - (((s0[i] * g + s1[i]) * g + s2[i]) * g + s3[i]) * resonances[i]) * scales[i]
            y = min(max(y, -_KNEE), _KNEE)
            y0 = (y - y * y * y * _CUBIC) * g + s0[i] * keep
            y1 = y0 * g + s1[i] * keep
            y2 = y1 * g + s2[i] * keep
            tones[i] = y3 = y2 * g + s3[i] * keep
            s0[i], s1[i], s2[i], s3[i] = y0 + y0 - s0[i], y1 + y1 - s1[i], y2 + y2 - s2[i], y3 + y3 - s3[i]
        left = right = _ZERO
        for i in range(voices):
            held, level, age = bars[i] < _HALF, levels[i], ages[i]
            bars[i] = bars[i] + beats[i] - np.floor(bars[i] + beats[i])
            rising = level + (_ONE - level) / max(attack - age, _ONE)
            pressed = rising if age < attack else sustain + (level - sustain) * decay
            levels[i] = level = pressed if held else level * release
            ages[i] = age + _ONE if held else _ZERO
            left += tones[i] * level * lefts[i]
            right += tones[i] * level * rights[i]
        out[n, 0], out[n, 1] = left, right


def reverb(
    x: Array, out: Array, lines: int, lengths: Array, poles: Array, gains: Array, feeds: Array, mix: Float
) -> None:
    rings, back = np.zeros((lines, _RING + 16), np.float32), lengths.astype(np.int64)
    damped, v = np.zeros(lines, np.float32), np.zeros(lines, np.float32)
    for n in range(len(out)):
        for side in range(2):
            wet = _ZERO
            for i in range(side, 16, 2):
                end = rings[i, (n - back[i]) & (_RING - 1)]
                wet += end
                v[i] = damped[i] = damped[i] * poles[i] + end * gains[i]
            out[n, side] = x[n, side] * (_ONE - mix) + wet * mix
        for i in range(0, 16, 4):
            a, b, c, d = v[i] + v[i + 1], v[i] - v[i + 1], v[i + 2] + v[i + 3], v[i + 2] - v[i + 3]
            v[i], v[i + 1], v[i + 2], v[i + 3] = a + c, b + d, a - c, b - d
        for i in range(4):
            a, b, c, d = v[i] + v[i + 4], v[i] - v[i + 4], v[i + 8] + v[i + 12], v[i + 8] - v[i + 12]
            v[i], v[i + 4], v[i + 8], v[i + 12] = a + c, b + d, a - c, b - d
        for i in range(16):
            rings[i, n & (_RING - 1)] = v[i] + x[n, i & 1] * feeds[i]


def channel_strip(
    x: Array,
    out: Array,
    sections: int,
    b0: Array,
    b1: Array,
    b2: Array,
    a1: Array,
    a2: Array,
    threshold: Float,
    slope: Float,
    attack: Float,
    release: Float,
    drive: Float,
    ceiling: Float,
    recovery: Float,
    window: int,
) -> None:
    s1, s2 = np.zeros((2, sections), np.float32), np.zeros((2, sections), np.float32)
    excesses, terms = np.zeros(window + 1, np.float32), np.zeros(window, np.float32)
    waiting = np.zeros((window, 2), np.float32)
    reduction = since_wrap = held = _ZERO
    total, at = 0.0, 0
    for n in range(len(out)):
        for side in range(2):
            u = x[n, side]
            for i in range(sections):
                y = b0[i] * u + s1[side, i]
                s1[side, i], s2[side, i] = b1[i] * u + s2[side, i] - a1[i] * y, b2[i] * u - a2[i] * y
                u = y
            waiting[at, side] = u
        left, right = waiting[at, 0], waiting[at, 1]
        wanted = max(np.log(max(abs(left), abs(right), _QUIET)) - threshold, _ZERO) * slope
        reduction = wanted + (reduction - wanted) * (attack if reduction < wanted else release)
        gain = drive * np.exp(-reduction)
        waiting[at, 0], waiting[at, 1] = math.tanh(left * gain), math.tanh(right * gain)

        excesses[at] = max(max(abs(waiting[at, 0]), abs(waiting[at, 1])) - ceiling, _ZERO)
        since_wrap = max(since_wrap, excesses[at])
        most = max(since_wrap, excesses[at + 1])
        held = max(most, most + (held - most) * recovery)
        total += held - terms[at]
        terms[at] = held
        at += 1
        if at == window:
            for i in range(window - 1, 0, -1):
                excesses[i] = max(excesses[i], excesses[i + 1])
            at, since_wrap = 0, _ZERO
        gain = ceiling / (np.float32(total / window) + ceiling)
        for side in range(2):
            out[n, side] = min(max(waiting[at, side] * gain, -ceiling), ceiling)
