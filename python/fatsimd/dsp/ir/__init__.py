"""The one dataflow IR. A node is a signal of float32 lanes; docs/dsp-compiler.md defines each op."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fatsimd._errors import ArgumentError

Floats = NDArray[np.float32]

TICK = 256  # states are cleaned whenever the stream's sample counter is a multiple of this
TINY = 2.0**-60  # smaller inputs and states become 0, so that even their squares are never subnormal
GROUP = 32  # the lanes that are summed in one tree, and the most that a back end sees in one node
MOST_LANES = 4096
LONGEST = 1 << 24  # of a delay, a table or a response: float32 counts exactly up to here

# The number of arguments of each op whose every lane depends only on that lane of its arguments, now.
ARITHMETIC = {
    **dict.fromkeys(("neg", "abs", "sqrt", "floor", "clean"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "lt", "le", "eq"), 2),
    "select": 3,
}
FUNCTIONS = dict.fromkeys(("exp", "log", "sin", "cos", "tanh", "sine"), 1)
PIECES = dict.fromkeys(("pow2", "exponent", "mantissa"), 1)  # of which the functions are made
COMPOUNDS = {"muladd": 3, "mulsub": 3, "addmul": 3, "submul": 3, "clamp": 3, "selectlt": 4}
ELEMENTWISE = ARITHMETIC | FUNCTIONS | PIECES | COMPOUNDS

# The same for the ops that stand for a fused recurrence, in the order in which the compiler looks for them.
RECURRENCES = {"ladder": 5, "svf": 4, "biquad": 6, "saw": 2, "phasor": 1, "follower": 3, "onepole": 2}

# Their first argument is read in the past, so it alone may be a later node.
MEMORIES = frozenset({"state", "delay", "tap"})


class ProgramError(ArgumentError):
    """An audio program is not valid. The message shows the line."""


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]
    lanes: int
    attr: Any = None
    where: str = ""  # "file:line" in the user's program

    def reading(self, args: Iterable[int]) -> "Node":
        """The same with other arguments, several times faster than _replace."""
        return tuple.__new__(Node, (self[0], tuple(args), self[2], self[3], self[4]))


@dataclass(frozen=True)
class Parameter:
    default: tuple[float, ...]  # for each lane
    low: float
    high: float
    ramp: int  # the samples that a change takes


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]  # their lanes, in order, are the output's channels
    channels: int  # of the input; 0 for a generator
    sample_rate: float
    parameters: Mapping[str, Parameter]
    latency: int = 0

    @property
    def output_channels(self) -> int:
        return sum(self.nodes[output].lanes for output in self.outputs)


class Builder:
    """Collects nodes. A "wire" stands for a node that comes later, and is gone from the finished graph."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self.where = ""

    def add(self, op: str, *args: int, lanes: int = 0, attr: Any = None) -> int:
        return self.keep(Node(op, args, lanes or self.nodes[args[0]].lanes, attr, self.where))

    def keep(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def constant(self, values: Any, lanes: int) -> int:
        return self.add("const", lanes=lanes, attr=np.full(lanes, values, np.float32))

    def connect(self, wire: int, source: int) -> None:
        self.nodes[wire] = self.nodes[wire]._replace(args=(source,))

    def redirect(self, old: int, new: int) -> None:
        """All that read `old` now read `new`."""
        self.nodes[old] = Node("wire", (new,), self.nodes[old].lanes)

    def gather(self, origins: Sequence[tuple[int, int]]) -> int:
        """A signal made of these lanes of these nodes."""
        starts, total = {}, 0
        for arg in dict.fromkeys(arg for arg, _ in origins):
            starts[arg], total = total, total + self.nodes[arg].lanes
        return self.add(
            "lanes", *starts, lanes=len(origins), attr=tuple(starts[arg] + lane for arg, lane in origins)
        )

    def resolve(self, index: int) -> int:
        while self.nodes[index].op == "wire":
            index = self.nodes[index].args[0]
        return index

    def finish(self, like: Graph, outputs: Iterable[int]) -> Graph:
        order = [index for index, node in enumerate(self.nodes) if node.op != "wire"]
        new, kept = {old: index for index, old in enumerate(order)}, [self.nodes[old] for old in order]
        new |= {old: new[self.resolve(old)] for old in range(len(self.nodes)) if old not in new}
        return _renamed(like, kept, outputs, new)


def _renamed(like: Graph, nodes: Iterable[Node], outputs: Iterable[int], new: Mapping[int, int]) -> Graph:
    rename = new.__getitem__
    nodes = [node.reading(map(rename, node.args)) if node.args else node for node in nodes]
    return replace(like, nodes=tuple(nodes), outputs=tuple(map(rename, outputs)))


def renumber(graph: Graph, order: Sequence[int]) -> Graph:
    """Only the nodes in `order`, in that order."""
    new = {old: index for index, old in enumerate(order)}
    return _renamed(graph, map(graph.nodes.__getitem__, order), graph.outputs, new)


Rule = Callable[[Builder, Node, int], int | None]


def rewrite(graph: Graph, rule: Rule) -> tuple[Graph, int]:
    """Shows `rule` each node, with its arguments already rewritten, and its old index. The rule gives the
    node that replaces it, or None. Also returns how many were replaced."""
    builder, changes = Builder(), 0
    new: list[int] = []
    wires: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        for arg in node.args:
            if arg >= index and arg not in wires:
                wires[arg] = builder.add("wire", lanes=graph.nodes[arg].lanes)
        if node.args and (changes or len(builder.nodes) > index):
            node = node.reading([new[arg] if arg < index else wires[arg] for arg in node.args])
        builder.where = node.where
        result = rule(builder, node, index)
        changes += result is not None
        new.append(builder.keep(node) if result is None else result)
    if not changes:
        return graph, 0
    for old, wire in wires.items():
        builder.connect(wire, new[old])
    return builder.finish(graph, (new[output] for output in graph.outputs)), changes


def present_args(node: Node) -> tuple[int, ...]:
    """The arguments whose value at this very sample the node needs."""
    return node.args[1:] if node.op in MEMORIES else node.args


def instant_args(node: Node) -> tuple[int, ...]:
    """Those and, where a varying delay can be 0, the signal that it delays."""
    return node.args if node.op == "tap" and not node.attr[0] else present_args(node)


def sources(nodes: Sequence[Node], node: Node) -> list[tuple[int, int]]:
    """The node and lane that each lane of a "lanes" node comes from."""
    if len(node.args) == 1:
        return [(node.args[0], lane) for lane in node.attr]
    every = [(arg, lane) for arg in node.args for lane in range(nodes[arg].lanes)]
    return [every[lane] for lane in node.attr]


def reach(node: Node) -> int:
    """The fewest samples that a delay looks back; 0 for any other node."""
    return int(node.attr if node.op == "delay" else node.attr[0] if node.op == "tap" else 0)


def padded(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


def users(graph: Graph) -> list[list[int]]:
    """For each node those that read it, once for each use; -1 stands for the output."""
    found: list[list[int]] = [[] for _ in graph.nodes]
    for index, node in enumerate(graph.nodes):
        for arg in node.args:
            found[arg].append(index)
    for output in graph.outputs:
        found[output].append(-1)
    return found


def components(roots: Iterable[int], needs: Callable[[int], Iterable[int]]) -> list[list[int]]:
    """The strongly connected components that `roots` reach, each sorted and after all that it needs.
    This is Tarjan's algorithm without recursion, since programs can be deep."""
    found: list[list[int]] = []
    open_nodes: list[int] = []
    depth: dict[int, int] = {}
    low: dict[int, int] = {}  # of open nodes only
    path: list[tuple[int, Iterator[int]]] = [(-1, iter(roots))]
    while path:
        node, rest = path[-1]
        for other in rest:
            if other not in depth:
                depth[other] = low[other] = len(open_nodes)
                open_nodes.append(other)
                path.append((other, iter(needs(other))))
                break
            if other in low:
                low[node] = min(low[node], low[other])
        else:
            path.pop()
            if path and low[node] == depth[node]:
                found.append(sorted(open_nodes[depth[node] :]))
                del open_nodes[depth[node] :]
                for member in found[-1]:
                    del low[member]
            elif path:
                low[path[-1][0]] = min(low[path[-1][0]], low[node])
    return found


def is_cycle(component: Sequence[int], needs: Callable[[int], Iterable[int]]) -> bool:
    return len(component) > 1 or component[0] in needs(component[0])


def in_cycles(count: int, needs: Callable[[int], Iterable[int]]) -> set[int]:
    return {index for part in components(range(count), needs) if is_cycle(part, needs) for index in part}


def recurrences(graph: Graph) -> list[list[int]]:
    """The parts that must run sample by sample: each state, with the cycles of states that it is on."""
    nodes = graph.nodes
    states = [index for index, node in enumerate(nodes) if node.op == "state"]
    parts = components(states, lambda i: nodes[i].args if nodes[i].op == "state" else instant_args(nodes[i]))
    return [part for part in parts if any(nodes[index].op == "state" for index in part)]


def in_recurrences(graph: Graph) -> set[int]:
    return {index for part in recurrences(graph) for index in part}


def sort(graph: Graph) -> Graph:
    """Puts each node after its arguments, as far as cycles allow. Every cycle must have a memory."""
    nodes, order = graph.nodes, []
    for part in components(range(len(nodes)), lambda index: nodes[index].args):
        order += part if len(part) == 1 else _sort_cycle(nodes, part)
    return renumber(graph, order)


def _sort_cycle(nodes: Sequence[Node], part: list[int]) -> list[int]:
    inside = set(part)
    parts = components(part, lambda index: [arg for arg in present_args(nodes[index]) if arg in inside])
    return [index for each in parts for index in each]


def prune(graph: Graph) -> Graph:
    """Without the nodes that the output does not need."""
    needed, pending = set(graph.outputs), list(graph.outputs)
    while pending:
        for arg in graph.nodes[pending.pop()].args:
            if arg not in needed:
                needed.add(arg)
                pending.append(arg)
    return graph if len(needed) == len(graph.nodes) else renumber(graph, sorted(needed))


def is_stateless(node: Node) -> bool:
    return node.op in ELEMENTWISE or node.op in ("lanes", "sum", "table", "switch")


def steady(graph: Graph) -> set[int]:
    """The nodes that depend only on constants and parameters."""
    found: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if node.op in ("const", "param") or (is_stateless(node) and found.issuperset(node.args)):
            found.add(index)
    return found
