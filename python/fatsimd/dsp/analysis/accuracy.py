"""Compares a program's output with the reference interpreter's."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fatsimd.dsp import ir
from fatsimd.dsp.ir import Floats, Graph, reference
from fatsimd.dsp.ir.reference import Samples
from fatsimd.dsp.passes.lowering import DIRECT

_RMS_SHARE, _PEAK_SHARE, _FLOOR = 1e-5, 1e-4, 1e-9  # of the reference's RMS and peak; and absolute
_NUDGE, _MARGIN = 2e-7, 4  # together a little over the documented error of the math functions


class Distance(NamedTuple):
    peak: float
    rms: float
    unmatched: int  # samples that are finite on one side only


@dataclass(frozen=True)
class Verdict:
    ok: bool
    by_rounding: bool  # it is far from float64, but only because it is float32
    error: Distance  # from float64
    snr: float  # dB
    expected: Samples  # float64, of the frames that were compared


def _distance(a: Samples, b: Samples) -> Distance:
    both = np.isfinite(a) & np.isfinite(b)
    with np.errstate(all="ignore"):
        errors = a[both].astype(np.float64) - b[both]
        rms = math.sqrt(np.square(errors).mean()) if errors.size else 0.0
    unmatched = int(np.count_nonzero(np.isfinite(a) != np.isfinite(b)))
    return Distance(float(abs(errors).max(initial=0)), rms, unmatched)


def _level(x: Samples) -> Distance:
    return _distance(x, np.zeros_like(x))


def _is_near(got: Samples, expected: Samples, *spreads: Distance) -> bool:
    error, level = _distance(got, expected), _level(expected)
    peak, rms, unmatched = (_MARGIN * max(column) for column in zip(Distance(0, 0, 0), *spreads, strict=True))
    return bool(
        error.peak <= _PEAK_SHARE * level.peak + _FLOOR + peak
        and error.rms <= _RMS_SHARE * level.rms + _FLOOR + rms
        and error.unmatched <= unmatched
    )


def _is_rounding(run: Callable[..., Samples], got: Floats, exact: Samples, fast: bool) -> bool:
    """Whether float32 explains the error. In any float32 implementation a phase drifts, a comparison flips
    and a low filter is noisy, so the reference runs again in float32. The output may differ from that only by
    as much as an error in the last bits of the math functions, sums and convolutions can cause."""
    rounded = run(dtype=np.float32)
    spreads = [_distance(rounded, exact)] if fast else []
    if _is_near(got, rounded, *spreads):
        return True
    for nudge in (_NUDGE, -_NUDGE):
        spreads.append(_distance(run(dtype=np.float32, nudge=nudge), rounded))
        if _is_near(got, rounded, *spreads):
            return True
    return False


def judge(
    graph: Graph, audio: Floats, got: Floats, params: Mapping[str, Any] | None = None, *, fast: bool = False
) -> Verdict:
    """`got` is what a new stream gave for `audio`; both are [frames, channels]."""
    # How far a NaN reaches is left open where there is an FFT, or where x * 0 is 0.
    if fast or any(node.op == "convolve" and len(node.attr) > DIRECT for node in ir.prune(graph).nodes):
        end = min(np.flatnonzero(~np.isfinite(audio).all(axis=1)), default=len(audio))
        audio, got = audio[:end], got[:end]
    run = functools.partial(reference.interpret, graph, audio, params)
    exact = run()
    error, near = _distance(got, exact), _is_near(got, exact)
    by_rounding = not near and _is_rounding(run, got, exact, fast)
    return Verdict(near or by_rounding, by_rounding, error, decibels(_level(exact).rms, error.rms), exact)


def decibels(a: float, b: float) -> float:
    """a / b in decibels; infinite if b is 0."""
    return math.inf if not b else 20 * (math.log10(a) - math.log10(b)) if a else -math.inf


def thd_n(x: Any, cycles_per_sample: float) -> float | None:
    """THD+N of the second half of `x`, in dB, ignoring DC. None if that is silent or not finite."""
    x = x[len(x) // 2 :].astype(np.float64)
    if len(x) * cycles_per_sample < 1 or not np.isfinite(x).all() or np.ptp(x, axis=0).max() < _FLOOR:
        return None
    angles = math.tau * cycles_per_sample * np.arange(len(x))
    basis = np.stack([np.sin(angles), np.cos(angles), np.ones(len(x))], axis=1)
    rest = x - basis @ np.linalg.lstsq(basis, x, rcond=None)[0]
    return -decibels(_level(x - x.mean(axis=0)).rms, _level(rest).rms)
