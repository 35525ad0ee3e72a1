"""What a profile tells the compiler. A stale or foreign one can cost time, but never a bit."""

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
from fatsimd.tuning.profiles import files
from fatsimd.tuning.profiles.profile import Profile

AXES = ("frames",)
SIDES = {True: " holds in a tile", False: " fails in a tile"}  # after a select's name
CONTROL, AT = "control", " at "  # in a site: for the kernel, while a parameter moves; before the line

_NEARLY_ALL = 0.9
_RARE = 0.5  # of the tiles. A guard costs about as much as two of the six or more operations that it skips
_FEWEST_TILES = 16
_CYCLES_PER_NANOSECOND = 3


def subject(source: Any, graph: Graph) -> str:
    """A function's file, and its name unless that is `effect`; or else a hash of the graph."""
    if not (code := getattr(source, "__code__", None)):
        return f"graph {hashlib.sha256(to_json(graph).encode()).hexdigest()[:16]}"
    return files.subject_of(code.co_filename) + ("" if code.co_name == "effect" else f":{code.co_name}")


def checked_profile(given: Any) -> Profile:
    profile = files.read_profile(given) if isinstance(given, str | os.PathLike) else given
    if not isinstance(profile, Profile):
        raise ArgumentError(f"profile is {given!r:.40}; give a Profile, its file, or True for the stored one")
    if profile.axes != AXES:
        raise ArgumentError(
            f"the profile of {profile.subject} is not one of audio; make one with `fatsimd profile dsp`"
        )
    return profile


def setting(name: str, values: Floats) -> str:
    """The condition that a parameter has these values, in digits that give the same bits back."""
    return f"{name} = {' '.join(str(value).removesuffix('.0') for value in values)}"


def _resting(profile: Profile, parameters: Mapping[str, Parameter]) -> dict[str, tuple[float, ...]]:
    found = {}
    for condition, rate in profile.conditions.items():
        name, _, text = condition.rpartition(" = ")
        seen = profile.parameters.get(name)
        if seen and not seen.held and rate.held >= _NEARLY_ALL * seen.tested:
            with contextlib.suppress(ValueError, ArgumentError):  # the program has changed since
                values = parameter_values(parameters, name, np.array(text.split(), np.float64))
                found[name] = tuple(values.tolist())
    return found


def _usual_block(profile: Profile) -> int | None:
    left = _NEARLY_ALL * sum(cost.nanoseconds for cost in profile.shapes.values())
    for (frames,), cost in sorted(profile.shapes.items()):
        if (left := left - cost.nanoseconds) <= 0:
            return frames
    return None


def _cycles(profile: Profile) -> dict[str, float]:
    frames = sum(size * cost.calls for (size,), cost in profile.shapes.items())
    lines = defaultdict[str, float](float)
    for site, cost in profile.sites().items() if frames else ():
        kernel, _, line = site.partition(AT)
        if kernel != CONTROL:
            lines[line] += cost.nanoseconds * _CYCLES_PER_NANOSECOND / frames
    return dict(lines)


def advise(profile: Profile, graph: Graph, options: Options) -> Hints:
    free = {name: each for name, each in graph.parameters.items() if name not in options.fixed}
    rare = {
        (name.removesuffix(ending), side): held / tested
        for name, (held, tested) in profile.conditions.items()
        for side, ending in SIDES.items()
        if name.endswith(ending) and tested >= _FEWEST_TILES and held <= _RARE * tested
    }
    return Hints(_resting(profile, free), rare, _usual_block(profile), _cycles(profile))


def guided_plans(graph: Graph, options: Options, advice: Hints) -> Sequence[Executable]:
    """The general plan, and after it the specialized one if a parameter rests."""
    each = [replace(advice, resting={}), *[advice] * bool(advice.resting)]
    return executables.link([executables.build(graph, replace(options, hints=one)) for one in each])
