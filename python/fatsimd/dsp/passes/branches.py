"""Passes on selects and switches. A back end has no jumps within a tile, only masks and guarded steps."""

from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np

from fatsimd.dsp import ir
from fatsimd.dsp.ir import Builder, Graph, Node
from fatsimd.dsp.passes.expressions import peephole, uniform
from fatsimd.dsp.passes.options import Options


@peephole("switches over constants became tables")
def tabulate(builder: Builder, node: Node, _: int) -> int | None:
    values = [uniform(builder.nodes[arg]) for arg in node.args[1:]] if node.op == "switch" else []
    if len(values) < 3 or None in values:
        return None
    return builder.add("table", node.args[0], attr=np.array(values, np.float32))


def exclusive_cone(
    nodes: Sequence[Node], uses: Sequence[Sequence[int]], root: int, excluded: Container[int], side: int = 0
) -> list[int]:
    """The stateless nodes that are computed only for `root`'s argument number `side`, that one included."""
    others = list(nodes[root].args)
    inside, pending = {root}, {others.pop(side)}
    while pending:
        pending.remove(index := max(pending))
        node = nodes[index]
        skippable = node.op in ir.ELEMENTWISE or node.op in ("table", "when")
        if skippable and index not in excluded and index not in others and inside.issuperset(uses[index]):
            inside.add(index)
            pending.update(node.args)
    return sorted(inside - {root})


def wrap_sides(graph: Graph, guards: Mapping[int, Sequence[tuple[int, str]]]) -> tuple[Graph, int]:
    """`guards` has, for some selects, the position of a side and the op to wrap it in. The wrapper has the
    side's value where the condition chooses that side, and may skip computing it elsewhere."""

    def rule(builder: Builder, node: Node, index: int) -> int | None:
        args = list(node.args)
        for side, op in guards.get(index, ()):
            args[side] = builder.add(op, args[side], args[0], attr=side == 1)
        return builder.keep(node.with_args(args)) if index in guards else None

    return ir.rewrite(graph, rule)


def _guard(graph: Graph, wanted: Callable[[bool, bool, int], bool]) -> tuple[Graph, int]:
    """Wraps sides of selects in "when". `wanted` is told whether the condition is invariant, whether the
    other side is 0, and how many operations would be skipped."""
    nodes, uses, invariant = graph.nodes, ir.users(graph), ir.invariant(graph)
    excluded = invariant | ir.recurrence_of(graph).keys()
    guards: dict[int, list[tuple[int, str]]] = {}
    for index, node in enumerate(nodes):
        for side in (1, 2) if node.op == "select" and index not in excluded else ():
            work = len(exclusive_cone(nodes, uses, index, excluded, side))
            silent = uniform(nodes[node.args[3 - side]]) == 0
            if nodes[node.args[side]].op != "when" and wanted(node.args[0] in invariant, silent, work):
                guards.setdefault(index, []).append((side, "when"))
    return wrap_sides(graph, guards)


def unswitch(graph: Graph, _: Options) -> tuple[Graph, str]:
    graph, count = _guard(graph, lambda invariant, _, work: invariant and work >= 4)
    return graph, f"{count} selects on parameters compute only the side that is chosen"


def skip_silence(graph: Graph, _: Options) -> tuple[Graph, str]:
    graph, count = _guard(graph, lambda invariant, silent, work: silent and not invariant and work >= 8)
    return graph, f"{count} selects of a costly signal or 0 skip it for tiles that are silent"
