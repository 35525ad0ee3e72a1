"""Runs the user's function on signals that record what is done to them, and makes a graph of the record."""

import contextvars
import inspect
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from fatsimd.dsp import ir
from fatsimd.dsp.ir import Builder, Graph, Node, ProgramError

SHORT = 8  # samples. In a feedback loop whose delays are all this short, each becomes a chain of states
_LIBRARY_MODULES = "fatsimd.dsp.", "fatsimd.core.", "numpy.", "scipy."  # an error points past their frames


class LaneError(ProgramError):
    """Lane counts do not fit. The program may well be right for another number of channels."""


@dataclass
class Trace:
    sample_rate: float
    builder: Builder = field(default_factory=Builder)
    parameters: dict[str, ir.Parameter] = field(default_factory=dict)
    functions: set[str] = field(default_factory=set)  # that made a node, and so were inlined
    noises: int = 0  # the calls of `noise` without a seed


_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def current() -> Trace:
    """The trace in progress, with its builder pointed at the user's line."""
    trace = _current.get()
    if trace is None:
        fail("signals exist only while dsp.compile runs your function; call this inside that function")
    trace.builder.where = _users_line(trace.functions)
    return trace


def _users_line(functions: set[str]) -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_LIBRARY_MODULES):
        if module.startswith("fatsimd.dsp.library."):
            functions.add(frame.f_code.co_name)
        frame = frame.f_back
    if not frame:
        return ""
    functions.add(frame.f_code.co_name)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def fail(message: str, where: str = "", kind: type[ProgramError] = ProgramError) -> NoReturn:
    """Raises an error that shows a line of the user's program: by default the one that is running."""
    where = where or _users_line(set())
    file, _, line = where.rpartition(":")
    source = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
    raise kind(f"{where}: {message}" + (f"\n    {source}" if source else ""))


def takes_input(function: Callable[..., Any]) -> bool:
    if not callable(function):
        raise ProgramError(f"{function!r:.60} is not a function; pass one that takes and returns a signal")
    signature = inspect.signature(function)
    for arguments in ((), (None,)):
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        # With both possible, f(pitch=440) is a generator, and f(*signals) gets the input.
        first = next(iter(signature.parameters.values()), None)
        return bool(arguments) or (first is not None and first.kind is first.VAR_POSITIONAL)
    raise ProgramError(
        f"{getattr(function, '__name__', 'the function')}{signature} must take one signal, or none if it "
        "is a generator; give its other arguments defaults, or make them with dsp.param"
    )


def record(body: Callable[[], int], sample_rate: float, channels: int) -> tuple[Graph, set[str]]:
    """The graph of the node that `body` returns, and the names of the functions that went into it."""
    trace = Trace(sample_rate)
    token = _current.set(trace)
    try:
        output = body()
    finally:
        _current.reset(token)
    _check_loops(trace.builder.nodes)
    graph = trace.builder.finish(Graph((), (), channels, sample_rate, trace.parameters), [output])
    return _protect_loops(_compensate_latency(ir.sort(graph))), trace.functions


def _check_loops(nodes: list[Node]) -> None:
    for node in nodes:
        if node.op == "wire" and not node.args:
            fail("this feedback signal is never defined; call its define(signal)", node.where)

    if looped := ir.in_cycles(len(nodes), lambda index: ir.same_frame_args(nodes[index])):
        fail(
            "this feedback loop has no delay, so each sample would need itself; "
            "put dsp.delay(signal, 1) on the way round, or give a delay that varies shortest=1",
            nodes[max(looped)].where,
        )


def _compensate_latency(graph: Graph) -> Graph:
    """Where paths of unequal latency meet, delays the earlier one. Drops the "latency" nodes."""
    nodes, invariant = graph.nodes, ir.invariant(graph)
    if all(node.op != "latency" for node in nodes):
        return graph
    latencies: dict[int, int] = {}
    needs = graph.args_of

    for part in ir.components(range(len(nodes)), needs):
        marks = [nodes[index] for index in part if nodes[index].op == "latency"]
        if marks and ir.is_cycle(part, needs):
            message = "a block with latency is inside a feedback loop, where it cannot be made up for"
            fail(message, marks[0].where)
        arriving = max((latencies.get(arg, 0) for index in part for arg in needs(index)), default=0)
        latencies.update(dict.fromkeys(part, arriving + sum(mark.attr for mark in marks)))
        if (total := latencies[part[0]]) > ir.LONGEST:
            fail(f"the latency adds up to {total} samples; the most is {ir.LONGEST}", marks[0].where)

    def rule(builder: Builder, node: Node, index: int) -> int | None:
        if node.op == "latency":
            return node.args[0]
        lags = [0 if old in invariant else latencies[index] - latencies[old] for old in needs(index)]
        args = [
            builder.add("delay", arg, attr=lag) if lag else arg
            for arg, lag in zip(node.args, lags, strict=True)
        ]
        return builder.keep(node.with_args(args))

    return replace(ir.rewrite(graph, rule)[0], latency=latencies[graph.outputs[0]])


def _protect_loops(graph: Graph) -> Graph:
    """Feedback must be cleaned of subnormals and NaN, or they would circulate for ever. A short loop gets
    states, which are cleaned every TICK samples. A long loop gets a "clean" node before each delay. This is
    part of the traced graph, so no pass can change it."""
    nodes = graph.nodes

    def short_needs(index: int) -> tuple[int, ...]:
        node = nodes[index]
        return node.args if node.op == "delay" and node.attr <= SHORT else ir.undelayed_args(node)

    short = ir.in_cycles(len(nodes), short_needs)
    looped = ir.in_cycles(len(nodes), graph.args_of)

    def rule(builder: Builder, node: Node, index: int) -> int | None:
        if node.op == "delay" and node.attr <= SHORT and index in short:
            state = node.args[0]
            for _ in range(node.attr):
                state = builder.add("state", state)
            return state
        if node.op in ("delay", "tap") and index in looped:
            return builder.keep(node.with_args((builder.add("clean", node.args[0]), *node.args[1:])))
        return None

    protected, changes = ir.rewrite(graph, rule)
    return ir.sort(protected) if changes else graph


def floats(values: Any, what: str, dimensions: int = 1) -> ir.Floats:
    """A user's numbers as float32, in at most that many dimensions."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        fail(f"{what} is {values!r:.60}; it must be real numbers")
    if array.ndim > dimensions or not 0 < array.size <= ir.LONGEST:
        fail(f"{what} has the shape {array.shape}; it must have 1 to {ir.LONGEST} values in {dimensions}-D")
    with np.errstate(over="ignore", under="ignore"):
        return np.atleast_1d(array.astype(np.float32))
