"""Where values lie in a clip's memory. What cannot stay in a register is a ring of [frame][lane]."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fatsimd.dsp import ir
from fatsimd.dsp.gpu.dataflow import Dataflow
from fatsimd.dsp.gpu.stages import Stage

_ALIGNMENT = 32  # floats


class Ring(NamedTuple):
    offset: int
    mask: int  # of a frame's number; 0 for what is invariant


@dataclass
class Memory:
    floats: int = 0
    values: dict[int, Ring] = field(default_factory=dict)
    carried: dict[int, Ring] = field(default_factory=dict)  # states that are in a register during a tile
    spectra: dict[int, tuple[Ring, Ring]] = field(default_factory=dict)  # of partitions, and their sums

    def take(self, frames: int, lanes: int) -> Ring:
        ring = Ring(self.floats, ir.next_pow2(frames) - 1)
        self.floats += -(-ir.next_pow2(frames) * lanes // _ALIGNMENT) * _ALIGNMENT
        return ring


def place_rings(flow: Dataflow, stages: list[Stage], span: int) -> Memory:
    """A ring holds its longest delay, and as much as its writer can be ahead of a reader: a tile within one
    loop, and otherwise the `span` of frames in one launch."""
    nodes, memory = flow.graph.nodes, Memory()
    phase_of = {index: phase for stage in stages for phase in stage.loop.phases() for index in phase.nodes}
    loop_of = {i: s.loop for s in stages if not s.sliced for phase in s.loop.phases() for i in phase.nodes}
    frames: dict[int, int] = {}
    for index, edges in flow.edges.items():
        node, phase = nodes[index], phase_of.get(index)
        if node.op == "state" and phase and phase.kind == "serial" and phase_of.get(node.args[0]) is phase:
            memory.carried[index] = memory.take(1, node.lanes)
            continue
        if node.op == "partitions":
            n, taps = node.attr
            ahead = (ir.TICK if phase else span) + n
            memory.spectra[index] = memory.take(ahead + len(taps), 2), memory.take(ahead, 2)
        for edge in edges:
            source = nodes[edge.source]
            if not (edge.direct and phase_of.get(edge.source) is phase):
                ahead = ir.TICK if index in loop_of and loop_of.get(edge.source) is loop_of[index] else span
                ahead += source.attr[0] if source.op == "partitions" else 0
                needed = 1 if edge.source in flow.invariant else ahead + edge.most
                frames[edge.source] = max(frames.get(edge.source, 0), needed)
    for index, count in sorted(frames.items()):
        memory.values[index] = memory.take(count, nodes[index].lanes)
    return memory
