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
    """It never changes, and any number of streams share it."""

    graph: Graph  # as it was traced
    options: Options
    schedule: Schedule
    reports: Sequence[passes.Report]
    image: Image
    loops: Sequence[int] = ()  # the addresses of its compiled loops, once it is linked

    @functools.cached_property
    def cycles(self) -> float:
        """Roughly, for each frame."""
        return sum(map(cost, self.schedule.graph.nodes))


def build(graph: Graph, options: Options) -> Executable:
    # A fixed parameter's default is its value, so that the result is the same without the pass.
    fixed = {
        name: replace(graph.parameters[name], default=tuple(each.tolist()))
        for name, each in options.fixed.items()
    }
    schedule, reports = passes.optimize(replace(graph, parameters={**graph.parameters, **fixed}), options)
    return Executable(graph, options, schedule, reports, make_image(schedule))


def link(plans: Sequence[Executable]) -> list[Executable]:
    """Gives the plans their compiled loops, with one call of the C compiler for all of them."""
    bodies = [
        [
            c_source.loop_body(plan.schedule, step, c_compiler.target_for(plan.options.isa))
            for task in plan.image.steps
            for step in task
            if step.kernel == "compiled"
        ]
        for plan in plans
    ]
    addresses = iter(c_compiler.build([body for each in bodies for body in each]))
    return [
        replace(plan, loops=[next(addresses) for _ in each]) for plan, each in zip(plans, bodies, strict=True)
    ]
