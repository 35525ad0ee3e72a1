"""The IR as a GPU sees it. Lanes stay whole, and shuffles and delays become addresses in their sources."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from fatsimd.dsp import ir
from fatsimd.dsp.ir import Builder, Graph, Node
from fatsimd.dsp.passes import branches, expressions, lowering, templates, vectors
from fatsimd.dsp.passes.options import Options

_VIEWS = "lanes", "delay"
_LOOK_BACK = *ir.MEMORIES, "fir", "partitions"


class Origin(NamedTuple):
    """Where one lane of a signal is found."""

    node: int
    lane: int
    delay: int


class Edge(NamedTuple):
    source: int
    least: int  # samples that it looks back
    most: int
    local: bool  # each lane reads only the same lane
    direct: bool  # and only now, so a register can hold the value


@dataclass(frozen=True)
class Flow:
    graph: Graph  # its output is an "output" node
    views: dict[int, list[Origin]]
    edges: dict[int, list[Edge]]  # of each node that is computed
    steady: set[int]  # the same for a whole clip
    moving: bool

    def origins(self, index: int) -> list[Origin]:
        return self.views.get(index) or [
            Origin(index, lane, 0) for lane in range(self.graph.nodes[index].lanes)
        ]


def _unfuse(graph: Graph, _: Options) -> tuple[Graph, str]:
    """Recurrences were only named so that they could be packed into lanes."""
    seconds: dict[int, int] = {}

    def rule(builder: Builder, node: Node, _: int) -> int | None:
        if node.op not in ir.RECURRENCES:
            return seconds[node.args[0]] if node.op == "second" else None
        outputs = templates.inline(builder, node.op, node.args)
        seconds[outputs[0]] = outputs[-1]
        return outputs[0]

    return ir.rewrite(graph, rule)[0], ""


def _give_a_past(graph: Graph, _: Options) -> tuple[Graph, str]:
    """What is steady has no ring, in which it could be 0 before the start. Nor has a loop of mere views."""
    nodes, ringless = graph.nodes, ir.steady(graph)
    for index, node in enumerate(nodes):
        if node.op == "lanes" and not ringless.isdisjoint(node.args):
            ringless.add(index)
    ringless |= ir.in_cycles(len(nodes), lambda i: nodes[i].args if nodes[i].op in _VIEWS else ())

    def rule(builder: Builder, node: Node, index: int) -> int | None:
        if node.op not in _LOOK_BACK or nodes[index].args[0] not in ringless:
            return None
        return builder.keep(node._replace(args=(builder.add("copy", node.args[0]), *node.args[1:])))

    return ir.rewrite(graph, rule)[0], ""


# None of them changes a bit.
_TIDY = expressions.compose, expressions.fold, expressions.share, expressions.drop_dead
_PASSES = (
    *(branches.tabulate, lowering.expand, *_TIDY),
    *(vectors.find_patterns, vectors.pack, _unfuse),
    *(expressions.identities, expressions.reduce_strength, *_TIDY, _give_a_past),
)


def _look_back(node: Node) -> tuple[int, int]:
    """The least and the most, into its first argument."""
    match node.op:
        case "state":
            return 1, 1
        case "tap":
            return node.attr[0], node.attr[1]
        case "fir":
            return 0, len(node.attr) - 1
        case "partitions":
            return 0, 2 * node.attr[0]
    return 0, 0


def _edges(flow: Flow, node: Node) -> list[Edge]:
    nodes, found = flow.graph.nodes, []
    for position, arg in enumerate(node.args):
        least, most = (0, 0) if position else _look_back(node)
        in_lane = node.op not in ("sum", "partitions")
        if arg not in flow.views:
            direct = in_lane and (position > 0 or node.op not in _LOOK_BACK)
            if not (direct and nodes[arg].op == "const"):  # which is written out where it is used
                found.append(Edge(arg, least, most, in_lane, direct))
            continue
        by_source = defaultdict(list)
        for lane, origin in enumerate(flow.views[arg]):
            by_source[origin.node].append((origin.delay, origin.lane == lane))
        for source, reads in by_source.items():
            local = in_lane and nodes[source].lanes == node.lanes and all(same for _, same in reads)
            found.append(Edge(source, least + min(reads)[0], most + max(reads)[0], local, False))
    return found


def make_flow(graph: Graph, options: Options, moving: bool = False) -> Flow:
    """If parameters may be `moving`, they become "control" nodes, which have a value for each frame."""
    graph = expressions.specialize(graph, options)[0]
    if moving:
        controls = (node._replace(op="control") if node.op == "param" else node for node in graph.nodes)
        graph = replace(graph, nodes=tuple(controls))
    for each in _PASSES:
        graph = each(graph, options)[0]
    builder = Builder(graph.nodes)
    graph = builder.finish(graph, [builder.add("output", graph.outputs[0])])
    nodes, flow = graph.nodes, Flow(graph, {}, {}, ir.steady(graph), moving)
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
