"""The IR's verifier. It runs between the passes, and on graphs that come from outside."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fatsimd.dsp import ir
from fatsimd.dsp.ir import Graph, Node, ProgramError

# Each op's number of arguments, or None for any. Arguments have the node's lanes, except for _RESHAPING.
_TRACED: dict[str, int | None] = {
    **ir.ARITHMETIC,
    **ir.FUNCTIONS,
    **dict.fromkeys(("input", "const", "param"), 0),
    **dict.fromkeys(("table", "noise", "delay", "state", "sum", "convolve"), 1),
    "tap": 2,
    "switch": None,
    "lanes": None,
}
_LOWERED: dict[str, int | None] = {
    **_TRACED,
    **ir.ELEMENTWISE,
    **ir.RECURRENCES,
    "cascade": None,
    **dict.fromkeys(("second", "fir", "partitions", "line", "copy", "output", "probe"), 1),
    "when": 2,
    "rarely": 2,
}
_RESHAPING = "lanes", "sum"


def _is_count(value: Any, least: int, most: int = ir.LONGEST) -> bool:
    return type(value) is int and least <= value <= most


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32 and 0 < value.size == len(value)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _holds_noise_keys(node: Node) -> bool:
    keys = node.attr
    return node.op == "const" and bool(((keys >= 0) & (keys < 1 << 24) & (keys % 1 == 0)).all())


_ATTRS: dict[str, Callable[[Graph, Node], bool]] = {
    "input": lambda graph, node: _is_count(node.attr, 0, graph.channels - 1),
    "const": lambda _, node: _is_array(node.attr) and node.attr.shape == (node.lanes,),
    "param": lambda graph, node: (
        _is_pair(node.attr)
        and isinstance(node.attr[0], str)
        and node.attr[0] in graph.parameters
        and _is_count(node.attr[1], 0, len(graph.parameters[node.attr[0]].default) - 1)
    ),
    "table": lambda _, node: _is_array(node.attr) and node.attr.ndim == 1,
    "convolve": lambda _, node: _is_array(node.attr) and node.attr.ndim == 1 and node.lanes == 1,
    "noise": lambda graph, node: _holds_noise_keys(graph.nodes[node.args[0]]),
    "delay": lambda _, node: _is_count(node.attr, 1, 2 * ir.LONGEST),
    "tap": lambda _, node: (
        _is_pair(node.attr) and _is_count(node.attr[0], 0) and _is_count(node.attr[1], node.attr[0])
    ),
    "sum": lambda _, node: node.lanes == 1,
    "switch": lambda _, node: len(node.args) > 1,
    "lanes": lambda graph, node: (
        isinstance(node.attr, tuple)
        and len(node.attr) == node.lanes
        and all(type(lane) is int and lane >= 0 for lane in node.attr)
        and max(node.attr) < sum(graph.nodes[arg].lanes for arg in node.args)
    ),
}


def _fault(graph: Graph, index: int, ops: dict[str, int | None]) -> str | None:
    op, args, lanes, *_ = node = graph.nodes[index]
    if op not in ops:
        return "there is no such op"
    if ops[op] not in (None, len(args)):
        return f"it cannot have {len(args)} argument(s)"
    if not _is_count(lanes, 1, ir.MOST_LANES):
        return f"it cannot have {lanes!r:.20} lanes"
    for position, arg in enumerate(args):
        if not _is_count(arg, 0, len(graph.nodes) - 1 if op in ir.DELAY_OPS and not position else index - 1):
            return f"its argument {arg!r:.20} is not an earlier node"
        if op not in _RESHAPING and graph.nodes[arg].lanes != lanes:
            return f"it has {lanes} lane(s), but its argument {arg} has {graph.nodes[arg].lanes}"
    if op in _ATTRS and not _ATTRS[op](graph, node):
        return f"its setting {node.attr!r:.40} is not valid"
    return None


def _fault_as_traced(graph: Graph) -> str | None:
    nodes = graph.nodes
    if not (_is_count(graph.channels, 0, ir.MOST_LANES) and _is_count(graph.latency, 0, 1 << 30)):
        return "its channels or latency are not valid"
    if not 1 <= graph.sample_rate < math.inf or len(graph.outputs) != 1:
        return "it must have a positive sample rate and one output"
    for name, each in graph.parameters.items():
        inside = all(each.low <= value <= each.high and math.isfinite(value) for value in each.default)
        if not (each.default and inside and _is_count(each.ramp, 0)):
            return f"the parameter {name!r:.40} is not valid"
    for index, node in enumerate(nodes):
        if node.op == "input" and (node.attr, node.lanes) != (0, graph.channels):
            return f"node {index} does not have the input's channels"
        if node.op == "param" and (node.attr[1] or node.lanes != len(graph.parameters[node.attr[0]].default)):
            return f"node {index} does not have its parameter's lanes"
    instant = ir.in_cycles(len(nodes), lambda index: ir.same_frame_args(nodes[index]))
    return f"node {min(instant)} is in a loop without a delay" if instant else None


def check(graph: Graph, after: str | None = None) -> None:
    """Raises ProgramError unless the graph is valid: as the tracer makes them, or `after` the named pass."""
    title = "the graph is not valid"
    if after:
        title = f"the pass {after} has a bug (go round it with off=[{after!r}])"
    for index, node in enumerate(graph.nodes):
        if fault := _fault(graph, index, _LOWERED if after else _TRACED):
            raise ProgramError(f"{title}: node {index}, {node.op!r:.20}: {fault}")
    if not all(_is_count(output, 0, len(graph.nodes) - 1) for output in graph.outputs):
        raise ProgramError(f"{title}: an output is not a node")
    if not after and (fault := _fault_as_traced(graph)):
        raise ProgramError(f"{title}: {fault}")
