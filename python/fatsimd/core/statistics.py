"""Confidence intervals for ratios of timings, without NumPy.

Noise in a timing is multiplicative, not additive, so samples are compared as logarithms and an estimate is a
geometric mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fatsimd._errors import ArgumentError

Samples = Sequence[float]
Ratio = tuple[Samples, Samples, bool]  # numerators, denominators, and whether they are paired


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float


def percentile(samples: Samples, percent: float) -> float:
    """Interpolates between neighbours, as NumPy does by default."""
    if not samples or not 0 <= percent <= 100:
        raise ArgumentError(f"{len(samples)} samples have no percentile {percent}")
    ordered, position = sorted(samples), (len(samples) - 1) * percent / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def ratio_interval(
    numerators: Samples, denominators: Samples, confidence: float = 0.95, *, paired: bool = True
) -> Interval:
    """The ratio of two sets of positive samples, with a two-sided interval.

    Interleaved samples are `paired` by index, which cancels a machine's drift (Student's test). Those of
    separate runs are not (Welch's). With fewer than two on a side the interval is 0 to infinity.
    """
    return mean_ratio_interval([(numerators, denominators, paired)], confidence)


def mean_ratio_interval(ratios: Sequence[Ratio], confidence: float = 0.95) -> Interval:
    """Their geometric mean. The interval covers their noise, and says nothing about ratios not measured."""
    if not 0 < confidence < 1:
        raise ArgumentError(f"confidence is {confidence!r}; it must be between 0 and 1")
    terms = [[x / len(ratios) for x in term] for ratio in ratios for term in _log_terms(*ratio)]
    centre = sum(map(_mean, terms))
    if min(map(len, terms)) < 2:
        return Interval(math.exp(centre), 0.0, math.inf)
    variance, margin = sum(map(_variance_of_mean, terms)), 0.0
    if variance:
        freedom = 1 / sum((_variance_of_mean(term) / variance) ** 2 / (len(term) - 1) for term in terms)
        margin = _student_quantile(confidence, freedom) * math.sqrt(variance)
    high = math.exp(centre + margin) if centre + margin < 700 else math.inf  # exp overflows at 709
    return Interval(math.exp(centre), math.exp(centre - margin), high)


def _log_terms(numerators: Samples, denominators: Samples, paired: bool) -> list[list[float]]:
    """Independent sets of samples whose means add up to the ratio's logarithm."""
    if not numerators or not denominators or not all(0 < x < math.inf for x in (*numerators, *denominators)):
        raise ArgumentError("a ratio needs samples on both sides, each positive and finite")
    if paired and len(numerators) != len(denominators):
        raise ArgumentError(f"{len(numerators)} samples cannot be paired with {len(denominators)}")
    above, below = [math.log(x) for x in numerators], [-math.log(x) for x in denominators]
    return [[a + b for a, b in zip(above, below, strict=True)]] if paired else [above, below]


def _mean(samples: Samples) -> float:
    return math.fsum(samples) / len(samples)


def _variance_of_mean(samples: Samples) -> float:
    mean = _mean(samples)
    return math.fsum((x - mean) ** 2 for x in samples) / (len(samples) - 1) / len(samples)


def _student_quantile(confidence: float, freedom: float) -> float:
    """The t with P(|T| < t) = confidence. Degrees of freedom are rounded down, which only widens it."""
    whole = max(math.floor(freedom + 1e-9), 1)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _student_mass(middle, whole) < confidence else (low, middle)
    return math.sqrt(whole) * math.tan(high)


def _student_mass(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) tan(angle)). It is an integral of cos^(freedom - 1), which is a finite series."""
    cosine, odd = math.cos(angle), freedom % 2
    total, term = 0.0, cosine if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total
