"""The passes that follow a profile. They keep every state, in its order, even where nothing hears it. A
stream can therefore change between any two plans that they make, and no bit shows it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from fatsimd.dsp import ir
from fatsimd.dsp.ir import RECURRENCES, Builder, Graph, Node
from fatsimd.dsp.passes import expressions
from fatsimd.dsp.passes.branches import exclusive
from fatsimd.dsp.passes.loops import Schedule
from fatsimd.dsp.passes.options import Hints, Options, cost

_STATEFUL = {"state", "line", "cascade", "partitions", *RECURRENCES}
_COSTLY = 6  # operations of a side, from which skipping them can pay for the guard
_RANGE_ENDS = 2.0**-126, np.inf  # that the math functions compare with


def line_of(node: Node) -> str:
    """As a profile names it, which does not depend on the folder."""
    return PurePath(node.where).name or "graph"


def _advice(options: Options) -> Hints:
    return options.hints or Hints()


def name_conditions(graph: Graph, _: Options) -> tuple[Graph, str]:
    """A select's name becomes its attr, before any select is gone."""
    seen, nodes = Counter[str](), list(graph.nodes)
    for index, node in enumerate(nodes):
        if node.op == "select" and not any(
            expressions.uniform(nodes[arg]) in _RANGE_ENDS for arg in nodes[node.args[0]].args
        ):
            seen[line := line_of(node)] += 1
            nodes[index] = node._replace(attr=line if seen[line] == 1 else f"{line} #{seen[line]}")
    return replace(graph, nodes=tuple(nodes)), f"{seen.total()} selects are known by their lines"


def _with_states(graph: Graph, longest: list[int]) -> Graph:
    """Prunes all but the output and the states. `longest` has what each line must hold for other plans."""
    builder = Builder(graph.nodes)
    roots = [index for index, node in enumerate(graph.nodes) if node.op in _STATEFUL]
    lines = [index for index in roots if graph.nodes[index].op == "line"]
    roots += [builder.add("delay", line, attr=frames) for line, frames in zip(lines, longest, strict=True)]
    rooted = ir.prune(replace(graph, nodes=tuple(builder.nodes), outputs=(*graph.outputs, *roots)))
    graph = replace(rooted, outputs=rooted.outputs[: len(graph.outputs)])
    builder, uses = Builder(graph.nodes), ir.users(graph)
    for part in ir.recurrences(graph):
        first = graph.nodes[part[0]]
        builder.where = first.where
        if set(part).issuperset(user for index in part for user in uses[index]):
            builder.add("copy", part[0])  # or a compiled loop would leave it out
        if len(part) > 1 and all(graph.nodes[index].op == "state" for index in part):
            builder.connect(part[0], builder.add("copy", *first.args))  # a frozen loop must hold one value
    return replace(graph, nodes=tuple(builder.nodes))


def _look_back(node: Node) -> int:
    return int(node.attr if node.op == "delay" else node.attr[1] if node.op == "tap" else len(node.attr))


def specialize(graph: Graph, options: Options) -> tuple[Graph, str]:
    """Resting parameters become constants. The stream checks that they still have those values."""
    resting, uses, before = _advice(options).resting, ir.users(graph), sum(map(cost, graph.nodes))
    longest = [
        max([1, *(_look_back(graph.nodes[user]) for user in uses[index])])
        for index, node in enumerate(graph.nodes)
        if node.op == "line"
    ]

    def constant(builder: Builder, node: Node, _: int) -> int | None:
        if node.op != "param" or node.attr[0] not in resting:
            return None
        values = np.array(resting[node.attr[0]])
        return builder.constant(values.take(node.attr[1] + np.arange(node.lanes), mode="clip"), node.lanes)

    def unguarded(builder: Builder, node: Node, _: int) -> int | None:
        settled = node.op == "when" and expressions.uniform(builder.nodes[node.args[1]]) is not None
        return node.args[0] if settled else None

    if not resting:
        return _with_states(graph, longest), "nothing: no parameter is known to rest"
    graph = expressions.fold(ir.rewrite(graph, constant)[0], options)[0]
    graph = _with_states(expressions.identities(ir.rewrite(graph, unguarded)[0], options)[0], longest)
    values = ", ".join(f"{name} = {' '.join(f'{x:g}' for x in each):.40}" for name, each in resting.items())
    gone = 1 - sum(map(cost, graph.nodes)) / before
    return graph, f"behind a guard, {values}; that leaves out about {gone:.0%} of the operations"


def _costly_sides(graph: Graph, options: Options) -> Iterator[tuple[int, int, str]]:
    """Each named select on a signal, the position of a side that is worth skipping, and the op that would.
    "when" guards a tile. In a one-sample loop only C can skip, frame by frame, and "rarely" has it do so."""
    nodes, uses, steady = list(graph.nodes), ir.users(graph), ir.steady(graph)
    loops = {index: part[0] for part in ir.recurrences(graph) for index in part}
    outside_loops = steady | loops.keys()
    for index, node in enumerate(graph.nodes):
        if node.op != "select" or not node.attr or node.args[0] in steady:
            continue
        looped = index in loops
        for side in 1, 2:
            if looped and not (options.compiled and loops.get(node.args[side]) == loops[index]):
                continue
            nodes[index] = node.reading((node.args[side], node.args[0], node.args[3 - side]))
            if len(exclusive(nodes, uses, index, steady if looped else outside_loops)) >= _COSTLY:
                yield index, side, "rarely" if looped else "when"
        nodes[index] = node


def skip_rare_sides(graph: Graph, options: Options) -> tuple[Graph, str]:
    rare, sides, notes = _advice(options).rare, defaultdict(list), []
    for index, side, op in _costly_sides(graph, options) if rare else ():
        node = graph.nodes[index]
        if (key := (node.attr, side == 1)) in rare and graph.nodes[node.args[side]].op != "when":
            sides[index].append((side, op))
            how = ", as an unlikely branch in its loop" * (op == "rarely")
            notes.append(
                f"the {'yes' if side == 1 else 'no'} of {node.attr}, in {rare[key]:.1%} of tiles{how}"
            )

    def rule(builder: Builder, node: Node, index: int) -> int | None:
        args = list(node.args)
        for side, op in sides.get(index, ()):
            args[side] = builder.add(op, args[side], args[0], attr=side == 1)
        return builder.keep(node.reading(args)) if index in sides else None

    note = f"computed only where needed: {'; '.join(notes)}" if notes else "nothing: no costly side is rare"
    return ir.rewrite(graph, rule)[0], note


def add_probes(graph: Graph, options: Options) -> tuple[Graph, str]:
    if not _advice(options).probes:
        return graph, "nothing: this plan records no profile"
    selects = [graph.nodes[index] for index in sorted({index for index, *_ in _costly_sides(graph, options)})]
    probes = [node._replace(op="probe", args=node.args[:1]) for node in selects]
    return replace(graph, nodes=(*graph.nodes, *probes)), f"{len(probes)} conditions are counted"


def weigh(schedule: Schedule, options: Options) -> tuple[Schedule, str]:
    """Each line's measured cost replaces its estimate, for the passes that make tasks."""
    measured, estimates, lines = _advice(options).cycles, defaultdict[str, float](float), {}
    for index, node in enumerate(schedule.graph.nodes if measured else ()):
        if index not in schedule.control:
            lines[node.where] = line = line_of(node)
            estimates[line] += cost(node)
    ratios = {line: measured[line] / each for line, each in estimates.items() if each and line in measured}
    if not ratios:
        return schedule, "nothing: no line's cost was measured"
    weights = {where: ratios[line] for where, line in lines.items() if line in ratios}
    worst = max(ratios, key=lambda line: abs(measured[line] - estimates[line]))
    return replace(schedule, weights=weights), (
        f"tasks follow the measured cost of {len(ratios)} lines; {worst} takes {measured[worst]:.0f} cycles "
        f"a frame, not {estimates[worst]:.0f}"
    )


def fit_tiles(schedule: Schedule, options: Options) -> tuple[Schedule, str]:
    """A tile is never longer than a block, so longer buffers would only lie further apart."""
    if not (block := _advice(options).block):
        return schedule, "nothing: no blocks were seen"
    control, *tasks = schedule.tasks
    most = max(ir.padded(block), ir.GROUP)
    fitted = [replace(task, tile=min(task.tile, most)) for task in tasks]
    shortened = sum(task.tile > most for task in tasks)
    note = f"blocks have up to {block:,} frames, so {shortened} tasks get shorter tiles"
    return replace(schedule, tasks=(control, *fitted)), note
