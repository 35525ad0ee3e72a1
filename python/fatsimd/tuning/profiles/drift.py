"""How far the work of one profile is from that of another."""

import math
from collections.abc import Mapping

from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.profiles.tables import Rate


def drift(one: Profile, other: Profile) -> float:
    """From 0 for the same kind of work to 1. The amount of work and the machine's speed do not matter."""
    moved = [{name for name, rate in each.parameters.items() if rate.held} for each in (one, other)]
    if moved[0] != moved[1]:
        return 1.0
    return max(shape_drift(one, other), _rate_drift(one.conditions, other.conditions))


def shape_drift(one: Profile, other: Profile) -> float:
    """The total variation distance between the two distributions of time over sizes, on the worst axis.

    Sizes are compared as powers of two: a batch of 7 counts as the same work as one of 8.
    """
    if not one.seconds or not other.seconds or one.axes != other.axes:
        return float(bool(one.seconds or other.seconds))
    differences: list[dict[int, float]] = [{} for _ in one.axes]
    for profile, sign in (one, 1), (other, -1):
        total = 1e9 * profile.seconds
        for sizes, cost in profile.shapes.items():
            for shares, size in zip(differences, sizes, strict=True):
                power = (size - 1).bit_length()
                shares[power] = shares.get(power, 0) + sign * cost.nanoseconds / total
    return max(sum(map(abs, shares.values())) / 2 for shares in differences)


def _rate_drift(one: Mapping[str, Rate], other: Mapping[str, Rate]) -> float:
    """The largest change of a rate, less an upper bound on two standard errors of that change."""
    pairs = [(one[name], other[name]) for name in one.keys() & other.keys()]
    changes = (
        abs(a.held / a.tested - b.held / b.tested) - math.sqrt(1 / a.tested + 1 / b.tested)
        for a, b in pairs
        if a.tested and b.tested
    )
    return max([0.0, *changes])
