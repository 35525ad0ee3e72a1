"""What the passes are told, and what they know of the machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fatsimd.dsp.ir import Floats, Node


@dataclass(frozen=True)
class Hints:
    """What a profile has shown. Plans that differ only in this can take over each other's state."""

    resting: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # parameters, with their values
    rare: Mapping[tuple[str, bool], float] = field(default_factory=dict)  # sides, with their shares of tiles
    block: int | None = None  # frames, which few blocks exceed
    cycles: Mapping[str, float] = field(default_factory=dict)  # for each frame, by line of the program
    probes: bool = False  # whether conditions are counted, for the next profile


@dataclass(frozen=True)
class Options:
    off: frozenset[str] = frozenset()
    fast: bool = False  # whether bits may change
    fixed: Mapping[str, Floats] = field(default_factory=dict)  # parameters that become constants
    compiled: bool = False  # whether loops become C
    isa: str = "scalar"
    cache_bytes: int = 32 << 10  # level 1, for data
    hints: Hints | None = None

    @property
    def vector(self) -> int:
        """The floats in a vector."""
        return (
            1
            if self.isa == "scalar"
            else 8
            if self.isa in ("avx2", "avxvnni")
            else 4
            if self.isa in _128
            else 16
        )

    @property
    def registers(self) -> int:
        return 16 if self.isa in ("scalar", "sse41", "avx2", "avxvnni") else 32


_128 = "sse41", "neon", "dotprod", "i8mm"

# Cycles for one vector of 8: from sample to sample for a recurrence, and its share of the CPU's throughput.
_CHAINS = {
    "onepole": 6,
    "follower": 10,
    "biquad": 9,
    "svf": 15,
    "ladder": 65,
    "phasor": 9,
    "saw": 9,
    "state": 25,
    "cascade": 14,
}
_WORK = {"div": 4, "sqrt": 5, "table": 10, "tap": 12, "noise": 8, "sum": 2}
_FREE = "const", "param", "delay", "second", "probe"


def cost(node: Node) -> float:
    """Roughly the cycles that a node takes for each frame. It guides choices, and never changes a result."""
    if node.op in _CHAINS:
        return _CHAINS[node.op] * max(1, node.lanes / 16)
    if node.op == "partitions":
        return 10 + 0.7 * len(node.attr[1]) / int(node.attr[0])
    work = len(node.attr) if node.op == "fir" else 0 if node.op in _FREE else _WORK.get(node.op, 1.5)
    return work * node.lanes / 8
