"""Small graphs that the compiler itself writes in the language: the math functions, which it expands, and
the recurrences with fused kernels, which it looks for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fatsimd.dsp import ir
from fatsimd.dsp.language import tracer
from fatsimd.dsp.language.primitives import floor, maximum, minimum, select
from fatsimd.dsp.language.signals import Signal, apply, index_of, make, stack
from fatsimd.dsp.library import recurrences

# ln 2 and 2 pi in two parts. The first has few bits, so its product with a whole number is exact.
_LN_2 = 0.693359375, -2.12194440e-4
_TURN = 6.28125, 1.9353071795864769e-3

# Minimax fits, lowest power first: e^r on +-ln 2 / 2, sin(2 pi r) / r on +-1/4, and tanh x / x on +-9.
_EXP = 1, 0.9999997, 0.49999148, 0.16667637, 0.041897997, 0.0082903225
_SINE = 6.2831855, -41.34168, 81.602234, -76.57498, 39.695827  # moved a little, to peak at exactly 1
_TANH_ABOVE = 1, 0.1338397, 0.0034989833, 2.0661053e-05, 1.3419528e-08
_TANH_BELOW = 1, 0.46717292, 0.025890158, 0.00032910175, 7.8046094e-07


def _polynomial(x: Signal, coefficients: Sequence[float]) -> Signal:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def _limited(x: Signal, bound: float) -> Signal:
    """Unlike `clip`, this keeps a NaN, since `minimum` and `maximum` then return their second argument."""
    return minimum(bound, maximum(-bound, x))


def _exp(x: Signal) -> Signal:
    x = minimum(89, maximum(-88, x))  # 2^n is then infinity and 0 at the ends
    n = floor(x * 1.4426950408889634 + 0.5)
    return _polynomial(x - n * _LN_2[0] - n * _LN_2[1], _EXP) * apply("pow2", n)


def _log(x: Signal) -> Signal:
    m = apply("mantissa", x)
    e = apply("exponent", x) + (m > 1.4142135)
    m = select(m > 1.4142135, m * 0.5, m)
    s = (m - 1) / (m + 1)
    result = _polynomial(s * s, (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9)) * s + e * 0.6931471805599453
    return select(x < 2.0**-126, select(x < 0, math.nan, -math.inf), select(x < math.inf, result, x))


def _sine_of_quarter_turn(r: Signal) -> Signal:
    return _polynomial(r * r, _SINE) * r


def _sine(turns: Signal) -> Signal:
    r = turns - floor(turns + 0.5)
    return _sine_of_quarter_turn(maximum(minimum(r, 0.5 - r), -0.5 - r))


def _turns(x: Signal) -> Signal:
    n = floor(x * (0.5 / math.pi) + 0.5)
    return (x - n * _TURN[0] - n * _TURN[1]) * (0.5 / math.pi)


def _cos(x: Signal) -> Signal:
    return _sine_of_quarter_turn(maximum(-0.25, 0.25 - abs(_turns(x))))


def _tanh(x: Signal) -> Signal:
    x = _limited(x, 9)
    square = x * x
    return _limited(_polynomial(square, _TANH_ABOVE) * x / _polynomial(square, _TANH_BELOW), 1)


def _saw(step: Signal, period: Signal) -> tuple[Signal, Signal]:
    phase = recurrences.cycle(step)
    return recurrences.smooth_ramp(phase, period), phase


_DEFINITIONS: dict[str, Callable[..., Signal | tuple[Signal, Signal]]] = {
    "ladder": recurrences.four_poles,
    "svf": recurrences.state_variable,
    "biquad": recurrences.biquad,
    "saw": _saw,
    "phasor": recurrences.cycle,
    "follower": recurrences.follower,
    "onepole": recurrences.onepole,
    "exp": _exp,
    "log": _log,
    "sine": _sine,
    "sin": lambda x: _sine(_turns(x)),
    "cos": _cos,
    "tanh": _tanh,
}


class Template(NamedTuple):
    nodes: tuple[ir.Node, ...]  # an "input" is the argument whose number is its attr
    outputs: tuple[int, ...]
    states: tuple[int, ...]
    operations: int  # its elementwise nodes


@functools.cache
def template(op: str) -> Template:
    function = _DEFINITIONS[op]
    inputs = (ir.RECURRENCES | ir.FUNCTIONS)[op]

    def body() -> int:
        results = function(*(make("input", lanes=1, attr=number) for number in range(inputs)))
        return index_of(stack(results if isinstance(results, tuple) else [results]))

    graph = tracer.record(body, 1, inputs)[0]
    last = graph.nodes[graph.outputs[0]]
    graph = ir.prune(ir.Graph(graph.nodes, last.args if last.op == "lanes" else graph.outputs, inputs, 1, {}))
    states = tuple(index for index, node in enumerate(graph.nodes) if node.op == "state")
    operations = sum(node.op in ir.ELEMENTWISE for node in graph.nodes)
    return Template(graph.nodes, graph.outputs, states, operations)


def inline(builder: ir.Builder, op: str, args: Sequence[int]) -> list[int]:
    """Adds a template's nodes, and returns its outputs."""
    pattern, lanes = template(op), builder.nodes[args[0]].lanes
    wires = {pattern.nodes[state].args[0]: builder.add("wire", lanes=lanes) for state in pattern.states}
    new: list[int] = []
    for node in pattern.nodes:
        if node.op == "input":
            new.append(args[node.attr])
        elif node.op == "const":
            new.append(builder.constant(node.attr, lanes))
        else:
            sources = wires if node.op == "state" else new
            new.append(builder.add(node.op, *(sources[arg] for arg in node.args)))
    for old, wire in wires.items():
        builder.connect(wire, new[old])
    return [new[output] for output in pattern.outputs]
