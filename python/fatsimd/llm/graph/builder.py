"""The words in which an architecture writes its forward pass. Each appends operations to a list."""

from collections.abc import Sequence
from typing import Any

from fatsimd import _native
from fatsimd.core.planner import Operation, Value, constant, external, scratch


class Graph:
    """Each row of a batch brings its token, position and sequence. `wanted` lists the rows whose logits
    are wanted, and `wanted_count` says how many those are."""

    def __init__(self, kv_format: str, context: int = 0) -> None:
        self.context = context  # the most positions of a sequence
        self.tokens, self.positions, self.sequences = external(1), external(1), external(1)
        self.wanted, self.wanted_count = external(1), external(1)
        self.operations: list[Operation] = []
        self.kv_format = kv_format
        self.kv_layers: list[tuple[int, int]] = []  # each one's KV heads and head size
        self._where = self.positions, self.sequences
        self._rows: Value | None = None

    def _emit(self, name: str, out: Value, *inputs: Value, **fields: Any) -> Value:
        self.operations.append(Operation(name, out, inputs, fields, self._rows))
        return out

    def embed(self, table: _native.Matrix, indices: Value) -> Value:
        return self._emit("embed", scratch(table.columns), indices, matrix=table)

    def matmul(self, x: Value, *matrices: _native.Matrix) -> Value:
        """The products, side by side."""
        out = scratch(sum(matrix.rows for matrix in matrices))
        for matrix, part in zip(matrices, out.split(*(matrix.rows for matrix in matrices)), strict=True):
            self._emit("matmul", part, x, matrix=matrix)
        return out

    def logits(self, x: Value, head: _native.Matrix) -> Value:
        return self._emit("matmul", external(head.rows), x, matrix=head)

    def rmsnorm(self, x: Value, weight: Sequence[float], epsilon: float) -> Value:
        return self._emit("rmsnorm", scratch(x.width), x, constant(weight), width=x.width, value=epsilon)

    def rmsnorm_heads(self, x: Value, weight: Sequence[float], head_size: int, epsilon: float) -> None:
        """In place."""
        heads = x.width // head_size
        self._emit("rmsnorm_heads", x, x, constant(weight), heads=heads, head_size=head_size, value=epsilon)

    def layernorm(self, x: Value, weight: Sequence[float], bias: Sequence[float], epsilon: float) -> Value:
        inputs = x, constant(weight), constant(bias)
        return self._emit("layernorm", scratch(x.width), *inputs, width=x.width, value=epsilon)

    def add_to(self, x: Value, y: Value) -> None:
        self._emit("add", x, x, y, width=x.width)

    # These six overwrite their first argument.

    def scale(self, x: Value, factor: float) -> Value:
        return self._emit("scale", x, x, width=x.width, value=factor)

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._emit("soft_cap", x, x, width=x.width, value=cap)

    def softmax(self, x: Value) -> Value:
        return self._emit("softmax", x, x, width=x.width)

    def gelu(self, x: Value) -> Value:
        return self._emit("gelu", x, x, width=x.width)

    def gelu_gate(self, gate: Value, up: Value) -> Value:
        return self._emit("gelu_gate", gate, gate, up, width=gate.width)

    def silu_gate(self, gate: Value, up: Value) -> Value:
        return self._emit("silu_gate", gate, gate, up, width=gate.width)

    def route(self, scores: Value, chosen: int, *, renormalize: bool) -> list[Value]:
        """Each row's best experts, and their scores."""
        fields = {"width": scores.width, "chosen": chosen, "value": float(renormalize)}
        return self._emit("route", scratch(2 * chosen), scores, **fields).split(chosen, chosen)

    def experts(self, x: Value, picks: Value, matrix: _native.Matrix, experts: int) -> Value:
        """The products with the picked experts, side by side. `x` is one input for all, or one for each."""
        out = scratch(picks.width * matrix.rows // experts)
        return self._emit(
            "experts", out, x, picks, matrix=matrix, width=x.width, experts=experts, chosen=picks.width
        )

    def combine(self, rows: Value, weights: Value) -> Value:
        width = rows.width // weights.width
        return self._emit("combine", scratch(width), rows, weights, width=width, chosen=weights.width)

    def rotate(self, x: Value, head_size: int, frequencies: Value, magnitude: float, *, pairs: bool) -> None:
        """RoPE, in place, on adjacent pairs or on the two halves of each head."""
        shape = {"heads": x.width // head_size, "head_size": head_size, "width": 2 * frequencies.width}
        name = "rope_pairs" if pairs else "rope_halves"
        self._emit(name, x, x, self._where[0], frequencies, value=magnitude, **shape)

    def store(self, keys: Value, values: Value, head_size: int) -> int:
        """Adds a layer to the KV cache, and returns its number."""
        self.kv_layers.append((keys.width // head_size, head_size))
        layer = len(self.kv_layers) - 1
        self.operations.append(
            Operation("store", None, (keys, *self._where, values), self._layer(layer), self._rows)
        )
        return layer

    def attention(self, queries: Value, layer: int, scale: float, window: int, cap: float) -> Value:
        fields = self._layer(layer) | {"window": window, "cap": cap}
        heads = queries.width // fields["head_size"]
        return self._emit(
            "attention", scratch(queries.width), queries, *self._where, heads=heads, value=scale, **fields
        )

    def keep_wanted(self, *values: Value) -> list[Value]:
        """From here on, only the wanted rows are computed. The others matter only to the KV cache."""
        self._rows = self.wanted_count
        positions, sequences, *kept = (
            self._emit("gather", scratch(value.width), value, self.wanted, width=value.width)
            for value in (*self._where, *values)
        )
        self._where = positions, sequences
        return kept

    def _layer(self, layer: int) -> dict[str, Any]:
        kv_heads, head_size = self.kv_layers[layer]
        return {"layer": layer, "kv_heads": kv_heads, "head_size": head_size, "format": self.kv_format}
