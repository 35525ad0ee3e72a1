"""Feeds tokens through a model's plan."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fatsimd import _native
from fatsimd.core.planner import WORD, Choices, Plan, Value, make_plan
from fatsimd.llm.generate.usage import Report, summed
from fatsimd.llm.graph.builder import Graph
from fatsimd.tuning.settings import FEW_ROWS, Tuning, choices_of


class PlanSet(NamedTuple):
    """A network under one tuning. Every plan of a network gives the same bits, from the same KV cache."""

    tuning: Tuning
    program: Plan
    few: Plan  # for batches of a few rows; the same one, unless they were tuned apart

    def program_for(self, rows: int) -> Plan:
        return self.few if 1 < rows <= FEW_ROWS else self.program


@dataclass(frozen=True)
class Network:
    """A model's forward pass over its packed weights, and how to run it."""

    graph: Graph
    logits: Value
    context: int
    threads: int  # 0 for the default

    def cache(self, sequences: int) -> _native.Cache:
        return _native.Cache(self.graph.kv_format, sequences, self.context, self.graph.kv_layers)

    def program(self, batch: int, choices: Choices | None = None) -> Plan:
        return make_plan(self.graph.operations, batch, choices)

    def plan(self, batch: int, tuning: Tuning) -> PlanSet:
        program = self.program(batch, choices_of(tuning))
        if (few := choices_of(tuning, "few")) == choices_of(tuning):
            return PlanSet(tuning, program, program)
        return PlanSet(tuning, program, self.program(min(batch, FEW_ROWS), few))


class Workspace:
    """A KV cache and a run on it, which may be swapped between batches. For one thread at a time."""

    def __init__(self, network: Network, program: Plan, cache: _native.Cache) -> None:
        graph = network.graph
        self.batch = program.handle.max_rows
        self.cache, self._network = cache, network
        rows = graph.tokens, graph.positions, graph.sequences, graph.wanted, graph.wanted_count
        self._rows = [array("i", bytes(WORD * self.batch)) for _ in rows]
        self._bindings: dict[Value, Any] = dict(zip(rows, self._rows, strict=True))
        self._runs: dict[Plan, _native.Run] = {}
        self._retired: list[Report] = []  # the sum of what runs counted that are gone
        self._timed = False
        self.use(program)

    def use(self, program: Plan) -> None:
        """Makes `run` that program's."""
        if program not in self._runs:
            run = program.start(self._network.threads, self._bindings)
            run.bind_cache(self.cache)
            run.reset(self._timed)
            self._runs[program] = run
        self.run = self._runs[program]

    def keep_only(self, programs: Collection[Plan]) -> None:
        """Frees the runs of the others."""
        for program in [program for program in self._runs if program not in programs]:
            self._retired = [summed([*self._retired, self._runs.pop(program).report()])]

    def report(self) -> Report:
        """As if one run had done it all."""
        return summed([*self._retired, *(run.report() for run in self._runs.values())])

    def reset(self, timed: bool) -> None:
        self._retired, self._timed = [], timed
        for run in self._runs.values():
            run.reset(timed)

    def write_logits_to(self, buffer: Any) -> None:
        for program, run in self._runs.items():
            program.bind(run, self._network.logits, buffer)
        self._bindings[self._network.logits] = buffer

    def fill(
        self, tokens: Sequence[int], positions: Sequence[int], sequences: Sequence[int], wanted: Sequence[int]
    ) -> None:
        """Sets the batch for `run`. The cache must have room. The `wanted` rows get logits."""
        for buffer, values in zip(
            self._rows, (tokens, positions, sequences, wanted, (len(wanted),)), strict=True
        ):
            if len(values) == 1:
                buffer[0] = values[0]
            elif values:
                buffer[: len(values)] = array("i", values)


class Context(Workspace):
    """A workspace for one sequence."""

    def __init__(self, network: Network, program: Plan) -> None:
        super().__init__(network, program, network.cache(1))
        self.length = 0
        self.last_logits = array("f", bytes(WORD * network.logits.width))
        self.write_logits_to(self.last_logits)

    def truncate(self, length: int) -> None:
        self.cache.resize(0, length)
        self.length = length

    def step(self, token: int) -> None:
        """Appends one token and sets `last_logits`."""
        self._append((token,), 1)

    def feed(self, ids: Sequence[int]) -> None:
        """Appends tokens, and sets `last_logits` to those after the last."""
        for first in range(0, len(ids), self.batch):
            self._append(ids[first : first + self.batch], int(first + self.batch >= len(ids)))

    def feed_with_logits(self, ids: Sequence[int], logits: Any) -> None:
        """Appends at most a batch of tokens, and writes the logits after each."""
        self.write_logits_to(logits)
        try:
            self._append(ids, len(ids))
        finally:
            self.write_logits_to(self.last_logits)

    def _append(self, ids: Sequence[int], wanted: int) -> None:
        rows, end = len(ids), self.length + len(ids)
        self.cache.resize(0, end)
        self.fill(ids, range(self.length, end), [0] * rows, range(rows - wanted, rows))
        self.run.execute(rows)
        self.length = end
