"""Turns a profile into hints for the compiler. A stale one can cost time, but it changes no result."""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fatsimd._errors import ArgumentError
from fatsimd.dsp.driver import executables
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.ir import Floats, Graph, Parameter
from fatsimd.dsp.ir.graph_json import to_json
from fatsimd.dsp.passes.options import Hints, Options
from fatsimd.dsp.runtime.streams import parameter_values
from fatsimd.tuning.profiles.cache import subject_of
from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.profiles.tables import size_quantile

AXES = ("frames",)
# The two conditions of a select are named by appending these to its name.
SIDES = {True: " holds in a tile", False: " fails in a tile"}
# A site is named "KERNEL at LINE". Work that only runs while a parameter moves has "control" for its kernel.
CONTROL, AT = "control", " at "

_NEARLY_ALL = 0.9
# A side of a select is worth skipping if at most this share of the tiles needs it. The test costs about as
# much as two operations, and skips six or more.
_RARE = 0.5
_MIN_TILES = 16  # in which a select must have been tested
_CYCLES_PER_NANOSECOND = 3


def subject(source: Any, graph: Graph) -> str:
    """What a program's profile is stored under: its function's file, with the function's name unless that
    is `effect`. A program without a function has a hash of its graph."""
    if not (code := getattr(source, "__code__", None)):
        return f"graph {hashlib.sha256(to_json(graph).encode()).hexdigest()[:16]}"
    return subject_of(code.co_filename) + ("" if code.co_name == "effect" else f":{code.co_name}")


def checked_profile(given: Any) -> Profile:
    profile = Profile.read(given) if isinstance(given, str | os.PathLike) else given
    if not isinstance(profile, Profile):
        raise ArgumentError(f"profile is {given!r:.40}; give a Profile, its file, or True for the stored one")
    if profile.axes != AXES:
        raise ArgumentError(
            f"the profile of {profile.subject} is not one of audio; make one with `fatsimd profile dsp`"
        )
    return profile


def value_condition(name: str, values: Floats) -> str:
    """Names the condition that a parameter has these values. The digits read back to the same bits."""
    return f"{name} = {' '.join(str(value).removesuffix('.0') for value in values)}"


def _resting(profile: Profile, parameters: Mapping[str, Parameter]) -> dict[str, tuple[float, ...]]:
    """The parameters that never moved and had one value in nearly all blocks, with that value."""
    found = {}
    for condition, rate in profile.conditions.items():
        name, _, text = condition.rpartition(" = ")
        seen = profile.parameters.get(name)
        if seen and not seen.held and rate.held >= _NEARLY_ALL * seen.tested:
            with contextlib.suppress(ValueError, ArgumentError):  # the program has changed since
                values = parameter_values(parameters, name, np.array(text.split(), np.float64))
                found[name] = tuple(values.tolist())
    return found


def _cycles(profile: Profile) -> dict[str, float]:
    """Each source line's cycles for one frame."""
    if not (frames := sum(size * cost.calls for (size,), cost in profile.shapes.items())):
        return {}
    lines = defaultdict[str, float](float)
    for site, cost in profile.sites().items():
        kernel, _, line = site.partition(AT)
        if kernel != CONTROL:
            lines[line] += cost.nanoseconds * _CYCLES_PER_NANOSECOND / frames
    return dict(lines)


def hints_from(profile: Profile, graph: Graph, options: Options) -> Hints:
    free = {name: each for name, each in graph.parameters.items() if name not in options.fixed}
    rare = {
        (name.removesuffix(ending), side): held / tested
        for name, (held, tested) in profile.conditions.items()
        for side, ending in SIDES.items()
        if name.endswith(ending) and tested >= _MIN_TILES and held <= _RARE * tested
    }
    block = size_quantile(profile.shapes, 0, _NEARLY_ALL) if profile.shapes else None
    return Hints(_resting(profile, free), rare, block, _cycles(profile))


def guided_executables(graph: Graph, options: Options, hints: Hints) -> Sequence[Executable]:
    """The general executable, followed by the specialized one if any parameter rests."""
    general = replace(hints, resting={})
    variants = [general, hints] if hints.resting else [general]
    return executables.link([executables.build(graph, replace(options, hints=each)) for each in variants])
