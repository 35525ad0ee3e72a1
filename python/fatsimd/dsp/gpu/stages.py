"""The GPU's schedule. A stage is a kernel, in which a work-group goes through a clip tile by tile.

Its work-items divide the frames and lanes of stateless work among them, but only the lanes of a recurrence.
FIR filters and convolutions end a stage, so that they, and every stage without state, can also be divided in
time among several work-groups."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from fatsimd.dsp import ir
from fatsimd.dsp.gpu.dataflow import Dataflow, Edge

# "wide" is parallel in frames and lanes, and "serial" in lanes only. "tiled" needs a TileLoop of its own.
Kind = Literal["wide", "serial", "partitions", "tiled"]

_SHORT = 16  # a loop through a shorter delay runs frame by frame, rather than with a barrier for each tile
_MANY_LANES = 16  # this many keep enough work-items busy even frame by frame


@dataclass(frozen=True, eq=False)
class Phase:
    """One loop, whose values stay in registers."""

    kind: Kind
    lanes: int
    nodes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class TileLoop:
    """A loop over tiles. Each round ends at a barrier. Feedback shorter than the tile is a nested loop."""

    tile: int
    rounds: list[list["Phase | TileLoop"]]

    def phases(self) -> Iterator[Phase]:
        for step in (step for steps in self.rounds for step in steps):
            yield from step.phases() if isinstance(step, TileLoop) else [step]


@dataclass(frozen=True)
class Stage:
    loop: TileLoop
    sliced: bool  # whether a clip's frames are divided among several work-groups
    convolutions: tuple[int, ...] = ()  # which follow it, with a group for each block


def _within(flow: Dataflow, index: int, members: Collection[int], tile: int) -> list[Edge]:
    """The edges on which a node waits for others of these, within one tile."""
    return [edge for edge in flow.edges[index] if edge.source in members and edge.least < tile]


def _units(flow: Dataflow, members: Collection[int], tile: int) -> list[tuple[Kind, list[int]]]:
    """Single nodes and cycles, each after those that it waits for."""
    inside, units = set(members), list[tuple[Kind, list[int]]]()
    for part in ir.components(sorted(inside), lambda i: [e.source for e in _within(flow, i, inside, tile)]):
        own = set(part)
        if edges := [edge for index in part for edge in _within(flow, index, own, tile)]:
            serial = all(edge.local and edge.least < _SHORT for edge in edges)
            units.append(("serial" if serial else "tiled", [i for _, (i,) in _units(flow, part, 1)]))
        else:
            units.append(("partitions" if flow.graph.nodes[part[0]].op == "partitions" else "wide", part))
    return units


def _nested_loop(flow: Dataflow, members: list[int], tile: int) -> TileLoop:
    """Uses the longest tile within which these nodes have no such cycle. A tile of one frame always works."""
    inside = set(members)
    delays = {edge.least for index in members for edge in _within(flow, index, inside, tile)} - {0}
    for shorter in sorted(delays, reverse=True):
        if all(kind != "tiled" for kind, _ in _units(flow, members, shorter)):
            break
    return _tile_loop(flow, members, shorter)


def _tile_loop(flow: Dataflow, members: Collection[int], tile: int) -> TileLoop:
    nodes, inside, units = flow.graph.nodes, set(members), _units(flow, members, tile)
    kinds = {index: kind for kind, part in units for index in part}
    readers: defaultdict[int, list[int]] = defaultdict(list)  # -1 for one that needs the value in memory
    for index, edges in flow.edges.items():
        for edge in edges:
            readers[edge.source].append(index if edge.direct and index in inside else -1)
    singles = [part[0] for kind, part in reversed(units) if kind == "wide"]

    # A product that only a recurrence reads is cheaper to compute there than to load.
    recurrent = {index for index, kind in kinds.items() if kind == "serial"}
    serial = set(recurrent)
    for index in singles:
        allowed = serial if nodes[index].lanes >= _MANY_LANES else recurrent
        if nodes[index].op in ir.ELEMENTWISE and readers[index] and allowed.issuperset(readers[index]):
            serial.add(index)
            kinds[index] = "serial"

    rounds: dict[int, int] = {}
    for _, part in units:
        kind = kinds[part[0]]
        earliest = (
            rounds[edge.source] + (not edge.direct or kinds[edge.source] != kind or kind == "tiled")
            for index in part
            for edge in _within(flow, index, inside, tile)
            if edge.source in rounds
        )
        rounds.update(dict.fromkeys(part, max(earliest, default=0)))
    for index in singles:  # as late as possible, so that it need not be stored
        places = {(kinds.get(reader), rounds.get(reader, 0)) for reader in readers[index]}
        if len(places) == 1 and (place := places.pop())[0] == kinds[index]:
            rounds[index] = place[1]

    together: defaultdict[tuple[int, Kind, int, int], list[int]] = defaultdict(list)
    for _, part in units:
        kind, first = kinds[part[0]], part[0]
        together[rounds[first], kind, nodes[first].lanes, -1 if kind in ("wide", "serial") else first] += part
    steps: defaultdict[int, list[Phase | TileLoop]] = defaultdict(list)
    for (number, kind, lanes, _), part in sorted(together.items()):
        steps[number].append(
            _nested_loop(flow, part, tile) if kind == "tiled" else Phase(kind, lanes, tuple(part))
        )
    return TileLoop(tile, list(steps.values()))


def make_stages(flow: Dataflow) -> list[Stage]:
    """The first stage computes the invariant nodes, once for each clip."""
    nodes, moving = flow.graph.nodes, flow.edges.keys() - flow.invariant
    levels: dict[int, int] = {}
    convolved: set[int] = set()
    for part in ir.components(
        sorted(moving), lambda i: [e.source for e in flow.edges[i] if e.source in moving]
    ):
        sources = {edge.source for index in part for edge in flow.edges[index]}
        op = nodes[part[0]].op if sources.isdisjoint(part) else "loop"
        after = (levels[source] + (source in convolved or op == "fir") for source in sources & levels.keys())
        levels.update(dict.fromkeys(part, max(after, default=0)))
        convolved.update(part if op == "partitions" else ())
    stages = [Stage(_tile_loop(flow, flow.edges.keys() & flow.invariant, 1), sliced=False)]
    for level in sorted(set(levels.values())):
        here = {index for index in moving if levels[index] == level}
        looped = here - convolved
        sliced = not any(edge.most and edge.source in looped for i in looped for edge in flow.edges[i])
        stages.append(Stage(_tile_loop(flow, looped, ir.TICK), sliced, tuple(sorted(here & convolved))))
    return stages
