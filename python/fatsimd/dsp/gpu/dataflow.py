"""The IR as a GPU sees it. Lanes stay whole, and shuffles and delays become addresses in their sources."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from fatsimd.dsp import ir
from fatsimd.dsp.ir import Builder, Graph, Node
from fatsimd.dsp.passes import branches, expressions, lowering, templates, vectors
from fatsimd.dsp.passes.options import Options

_VIEWS = "lanes", "delay"
_LOOK_BACK = *ir.DELAY_OPS, "fir", "partitions"


class Origin(NamedTuple):
    """Where one lane of a signal is found."""

    node: int
    lane: int
    delay: int


class Edge(NamedTuple):
    source: int
    least: int  # the fewest and the most samples that it looks back
    most: int
    local: bool  # each lane reads only the same lane
    direct: bool  # it is local and has no delay, so a register can hold the value


@dataclass(frozen=True)
class Dataflow:
    graph: Graph  # its output is an "output" node
    views: dict[int, list[Origin]]
    edges: dict[int, list[Edge]]  # of each node that is computed
    invariant: set[int]  # the same for a whole clip
    moving: bool  # whether parameters have a value for each frame

    def origins(self, index: int) -> list[Origin]:
        lanes = self.graph.nodes[index].lanes
        return self.views.get(index) or [Origin(index, lane, 0) for lane in range(lanes)]


def _unfuse(graph: Graph, _: Options) -> tuple[Graph, str]:
    """Expands the fused recurrences again. They were only matched so that `pack` could make lanes of them."""
    seconds: dict[int, int] = {}

    def rule(builder: Builder, node: Node, _: int) -> int | None:
        if node.op not in ir.RECURRENCES:
            return seconds[node.args[0]] if node.op == "second" else None
        outputs = templates.inline(builder, node.op, node.args)
        seconds[outputs[0]] = outputs[-1]
        return outputs[0]

    return ir.rewrite(graph, rule)[0], ""


def _copy_before_delays(graph: Graph, _: Options) -> tuple[Graph, str]:
    """A delay reads its source's ring, which holds 0 before the clip starts. An invariant value has no such
    ring, and nor has a cycle of only views, so a copy is inserted to give them one."""
    nodes, ringless = graph.nodes, ir.invariant(graph)
    for index, node in enumerate(nodes):
        if node.op == "lanes" and not ringless.isdisjoint(node.args):
            ringless.add(index)
    ringless |= ir.in_cycles(len(nodes), lambda i: nodes[i].args if nodes[i].op in _VIEWS else ())

    def rule(builder: Builder, node: Node, index: int) -> int | None:
        if node.op not in _LOOK_BACK or nodes[index].args[0] not in ringless:
            return None
        return builder.keep(node.with_args((builder.add("copy", node.args[0]), *node.args[1:])))

    return ir.rewrite(graph, rule)[0], ""


# None of them changes a bit.
_CLEANUP = expressions.compose, expressions.fold, expressions.merge_common, expressions.drop_dead
_PASSES = (
    *(branches.tabulate, lowering.expand, *_CLEANUP),
    *(vectors.find_patterns, vectors.pack, _unfuse),
    *(expressions.identities, expressions.reduce_strength, *_CLEANUP, _copy_before_delays),
)


def _edges(flow: Dataflow, node: Node) -> list[Edge]:
    nodes, found = flow.graph.nodes, []
    delays = 1 if node.op == "state" else ir.shortest_delay(node), ir.longest_delay(node)
    for position, arg in enumerate(node.args):
        least, most = (0, 0) if position else delays
        in_lane = node.op not in ("sum", "partitions")
        if arg not in flow.views:
            direct = in_lane and (position > 0 or node.op not in _LOOK_BACK)
            if not (direct and nodes[arg].op == "const"):  # a constant becomes a literal in the source
                found.append(Edge(arg, least, most, in_lane, direct))
            continue
        by_source = defaultdict(list)
        for lane, origin in enumerate(flow.views[arg]):
            by_source[origin.node].append((origin.delay, origin.lane == lane))
        for source, reads in by_source.items():
            local = in_lane and nodes[source].lanes == node.lanes and all(same for _, same in reads)
            found.append(Edge(source, least + min(reads)[0], most + max(reads)[0], local, False))
    return found


def make_dataflow(graph: Graph, options: Options, moving: bool = False) -> Dataflow:
    """If parameters may be `moving`, they become "control" nodes, which have a value for each frame."""
    graph = expressions.specialize(graph, options)[0]
    if moving:
        controls = (node._replace(op="control") if node.op == "param" else node for node in graph.nodes)
        graph = replace(graph, nodes=tuple(controls))
    for each in _PASSES:
        graph = each(graph, options)[0]
    builder = Builder(graph.nodes)
    graph = builder.finish(graph, [builder.add("output", graph.outputs[0])])
    nodes, flow = graph.nodes, Dataflow(graph, {}, {}, ir.invariant(graph), moving)
    views = [index for index, node in enumerate(nodes) if node.op in _VIEWS]
    for (index,) in ir.components(views, lambda i: [arg for arg in nodes[i].args if nodes[arg].op in _VIEWS]):
        node = nodes[index]
        every = [origin for arg in node.args for origin in flow.origins(arg)]
        flow.views[index] = (
            [every[lane] for lane in node.attr]
            if node.op == "lanes"
            else [origin._replace(delay=origin.delay + node.attr) for origin in every]
        )
    pending = list(graph.outputs)
    while pending:
        if (index := pending.pop()) not in flow.edges:
            flow.edges[index] = _edges(flow, nodes[index])
            pending += [edge.source for edge in flow.edges[index]]
    return flow
