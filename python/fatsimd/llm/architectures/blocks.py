"""The parts that papers take for granted: each takes its tensors by name, and writes its operations."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fatsimd.core.planner import Value, constant
from fatsimd.llm.architectures.shape import Shape
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.graph.rope import Rope
from fatsimd.llm.weights.tensors import Weights


@dataclass(frozen=True)
class Parts:
    """What is found both inside the layers and around them."""

    graph: Graph
    weights: Weights
    shape: Shape
    prefix: str  # of the tensors' names
    norm_offset: float  # what is added to the stored weights of an RMSNorm

    def _weight(self, name: str) -> str:
        return f"{self.prefix}{name}.weight"

    def rmsnorm(self, x: Value, name: str) -> Value:
        weight = self.weights.vector(self._weight(name), x.width, self.norm_offset)
        return self.graph.rmsnorm(x, weight, self.shape.epsilon)

    def layernorm(self, x: Value, name: str) -> Value:
        weight, bias = (
            self.weights.vector(f"{self.prefix}{name}.{kind}", x.width) for kind in ("weight", "bias")
        )
        return self.graph.layernorm(x, weight, bias, self.shape.epsilon)

    def linear(self, x: Value, *, bias: bool = False, transposed: bool = False, **rows: int) -> Value:
        """The products with the named matrices of so many rows, side by side."""
        named = {self._weight(name): count for name, count in rows.items()}
        y = self.graph.matmul(x, *self.weights.stacked(named, x.width, transposed=transposed))
        if bias:
            first, *rest = (
                self.weights.vector(f"{self.prefix}{name}.bias", count) for name, count in rows.items()
            )
            self.graph.add_to(y, constant(sum(rest, first)))
        return y


@dataclass(frozen=True)
class Layer(Parts):
    """Its shape is its own, so an architecture may replace it from layer to layer."""

    index: int

    @property
    def window(self) -> int:
        return self.shape.windows[self.index] if self.shape.windows else 0

    def qkv(
        self, x: Value, *, fused: bool = False, bias: bool = False, transposed: bool = False
    ) -> list[Value]:
        """The queries beside the keys, since both are normed and rotated at once; then the values."""
        q, kv = self.shape.heads * self.shape.head_size, self.shape.kv_heads * self.shape.head_size
        rows = {"attn_qkv": q + 2 * kv} if fused else {"attn_q": q, "attn_k": kv, "attn_v": kv}
        return self.linear(x, bias=bias, transposed=transposed, **rows).split(q + kv, kv)

    def norm_heads(self, qk: Value) -> None:
        shape = self.shape
        q, k = (
            self.weights.vector(self._weight(f"attn_{which}_norm"), shape.head_size, self.norm_offset)
            for which in "qk"
        )
        self.graph.rmsnorm_heads(qk, q * shape.heads + k * shape.kv_heads, shape.head_size, shape.epsilon)

    def attend(self, x: Value, qk: Value, v: Value, scale: float = 0, cap: float = 0) -> tuple[Value, Value]:
        """Returns `x` too: once the last layer has stored its keys, only the wanted rows go on."""
        q, k = qk.split(qk.width - v.width, v.width)
        cached = self.graph.store(k, v, self.shape.head_size)
        if self.index == self.shape.layers - 1:
            q, x = self.graph.keep_wanted(q, x)
        return x, self.graph.attention(
            q, cached, scale or 1 / math.sqrt(self.shape.head_size), self.window, cap
        )

    def gated_ffn(self, x: Value, gate: Callable[[Value, Value], Value], *, fused: bool = False) -> Value:
        ffn = self.shape.ffn
        both = self.linear(x, ffn_up=2 * ffn) if fused else self.linear(x, ffn_gate=ffn, ffn_up=ffn)
        return self.linear(gate(*both.split(ffn, ffn)), ffn_down=x.width)


class Decoder:
    """The two ends of a model, and its layers."""

    def __init__(self, graph: Graph, weights: Weights, shape: Shape, norm_offset: float = 0) -> None:
        self.ends = Parts(graph, weights, shape, "", norm_offset)
        self._graph, self._weights, self._shape = graph, weights, shape
        vocabulary = weights.rows_of("token_embd.weight")
        self._table = weights.matrix("token_embd.weight", vocabulary, shape.width, is_head=shape.tied)

    def embed(self) -> Value:
        return self._graph.embed(self._table, self._graph.tokens)

    def layers(self) -> Iterator[Layer]:
        for index in range(self._shape.layers):
            yield Layer(
                self._graph, self._weights, self._shape, f"blk.{index}.", self.ends.norm_offset, index
            )

    def rotation(self, rope: Rope | None = None, *, pairs: bool = False) -> Callable[[Value], None]:
        """The model's RoPE, unless another is given."""
        rope = rope or self._shape.rope
        assert rope
        tables = {
            name: table or self._weights.divisors(name, rope.width // 2)
            for name, table in rope.tables.items()
        }
        frequencies = constant(rope.frequencies(tables.get(rope.table_for(self._graph.context))))
        return functools.partial(
            self._graph.rotate,
            head_size=self._shape.head_size,
            frequencies=frequencies,
            magnitude=rope.magnitude,
            pairs=pairs,
        )

    def logits(self, x: Value) -> Value:
        if self._shape.tied:
            self._weights.skip("output.weight")
            return self._graph.logits(x, self._table)
        return self._graph.logits(
            x, self._weights.matrix("output.weight", self._table.rows, x.width, is_head=True)
        )
