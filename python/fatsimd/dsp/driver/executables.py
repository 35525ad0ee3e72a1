"""A graph, compiled for one back end and instruction set."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fatsimd.dsp import passes
from fatsimd.dsp.backends import c_compiler, c_source
from fatsimd.dsp.backends.image import Image, make_image
from fatsimd.dsp.ir import Graph
from fatsimd.dsp.passes.loops import Schedule
from fatsimd.dsp.passes.options import Options, cost


@dataclass(frozen=True)
class Executable:
    """It is immutable, so any number of streams can share it."""

    graph: Graph  # as it was traced
    options: Options
    schedule: Schedule
    notes: Sequence[passes.PassNote]
    image: Image
    loops: Sequence[int] = ()  # the addresses of its compiled loops, once it is linked

    @functools.cached_property
    def cycles(self) -> float:
        """An estimate of what one frame takes."""
        return sum(map(cost, self.schedule.graph.nodes))


def build(graph: Graph, options: Options) -> Executable:
    # A fixed parameter's default becomes its value, so that the result is the same with "specialize" off.
    schedule, notes = passes.optimize(graph.with_defaults(options.fixed), options)
    return Executable(graph, options, schedule, notes, make_image(schedule))


def link(executables: Sequence[Executable]) -> list[Executable]:
    """Compiles and loads their C loops, with one call of the C compiler for all of them."""
    bodies = [
        [
            c_source.loop_body(executable.schedule, step, c_compiler.target_for(executable.options.isa))
            for task in executable.image.steps
            for step in task
            if step.kernel == "compiled"
        ]
        for executable in executables
    ]
    addresses = iter(c_compiler.build([body for each in bodies for body in each]))
    return [
        replace(executable, loops=[next(addresses) for _ in each])
        for executable, each in zip(executables, bodies, strict=True)
    ]
