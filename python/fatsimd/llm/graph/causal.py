"""What a causal decoder adds to a network: attention over a KV cache, and logits for some of the rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fatsimd import _native
from fatsimd.core.planner import Operation, Plan, Value, external, scratch
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.graph.network import Network, Workspace


class CausalGraph(Graph):
    """Each row of a batch also names its sequence in the KV cache, by a seq_id."""

    def __init__(self, kv_format: str, context: int = 0) -> None:
        super().__init__(context)
        self.kv_format = kv_format
        self.kv_layers: list[tuple[int, int]] = []  # each one's KV heads and head size
        # `_wanted` lists the rows whose logits are needed, and `_wanted_count` says how many those are.
        self._seq_ids, self._wanted, self._wanted_count = external(1), external(1), external(1)
        self.inputs += self._seq_ids, self._wanted, self._wanted_count

    def store(self, keys: Value, values: Value, head_size: int) -> int:
        """Adds a layer to the KV cache, and returns its number."""
        self.kv_layers.append((keys.width // head_size, head_size))
        layer = len(self.kv_layers) - 1
        inputs = keys, self._positions, self._seq_ids, values
        self.operations.append(Operation("store", None, inputs, self._layer(layer), self._row_count))
        return layer

    def attention(self, queries: Value, layer: int, scale: float, window: int, cap: float) -> Value:
        fields = self._layer(layer) | {"window": window, "cap": cap, "value": scale}
        heads, out = queries.width // fields["head_size"], scratch(queries.width)
        return self._emit("attention", out, queries, self._positions, self._seq_ids, heads=heads, **fields)

    def keep_wanted(self, *values: Value) -> list[Value]:
        """From here on, only rows that need logits are computed. The others only had to fill the KV cache."""
        self._row_count = self._wanted_count
        self._positions, self._seq_ids, *kept = [
            self._emit("gather", scratch(value.width), value, self._wanted, width=value.width)
            for value in (self._positions, self._seq_ids, *values)
        ]
        return kept

    def logits(self, x: Value, head: _native.Matrix) -> Value:
        return self._emit("matmul", external(head.rows), x, matrix=head)

    def _layer(self, layer: int) -> dict[str, Any]:
        kv_heads, head_size = self.kv_layers[layer]
        return {"layer": layer, "kv_heads": kv_heads, "head_size": head_size, "format": self.kv_format}


class CausalNetwork(Network):
    graph: CausalGraph
    packed_file: Path | None = None  # of the packed cache, if the weights are mapped from it

    def __init__(self, graph: CausalGraph, threads: int, logits: Value) -> None:
        super().__init__(graph, threads)
        self.logits = logits
        self.vocabulary = logits.width  # padding may make it larger than the tokenizer's size

    def cache(self, sequences: int) -> _native.Cache:
        return _native.Cache(self.graph.kv_format, sequences, self.context, self.graph.kv_layers)


class CausalWorkspace(Workspace):
    """All its runs share one KV cache, so the plan may change between any two batches."""

    def __init__(self, network: CausalNetwork, plan: Plan, cache: _native.Cache) -> None:
        self.cache, self._logits = cache, network.logits
        super().__init__(network, plan)

    def write_logits_to(self, buffer: Any) -> None:
        self.bind(self._logits, buffer)

    def set_batch(
        self, tokens: Sequence[int], positions: Sequence[int], seq_ids: Sequence[int], wanted: Sequence[int]
    ) -> None:
        """The cache must already have room for the positions. The `wanted` rows get logits."""
        self.fill(tokens, positions, seq_ids, wanted, (len(wanted),))

    def _start(self, plan: Plan) -> _native.Run:
        run = super()._start(plan)
        run.bind_cache(self.cache)
        return run
