"""Qwen3: Qwen2 without the biases, with an RMSNorm on each head of q and k, and a head size of its own."""

from collections.abc import Collection
from dataclasses import dataclass

from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import Architecture
from fatsimd.llm.architectures.blocks import Decoder, Layer
from fatsimd.llm.architectures.qwen2 import qwen_shape
from fatsimd.llm.architectures.shape import gguf_shape
from fatsimd.llm.files.hyperparameters import Settings
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.weights.tensors import Weights


@dataclass(frozen=True)
class Qwen3(Architecture):
    gguf_name = "qwen3"

    def forward(self, graph: Graph, weights: Weights) -> Value:
        decoder = Decoder(graph, weights, self.shape)
        rotate = decoder.rotation()
        x = decoder.embed()
        for layer in decoder.layers():
            qk, v = layer.qkv(layer.rmsnorm(x, "attn_norm"))
            layer.norm_heads(qk)
            rotate(qk)
            x, h = layer.attend(x, qk, v)
            graph.add_to(x, layer.linear(h, attn_output=x.width))
            graph.add_to(x, self.feed_forward(layer, layer.rmsnorm(x, "ffn_norm")))
        return decoder.logits(decoder.ends.rmsnorm(x, "output_norm"))

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        return layer.gated_ffn(x, layer.graph.silu_gate)


def from_gguf(settings: Settings, tensors: Collection[str]) -> Qwen3:
    return Qwen3(gguf_shape(settings, tensors))


def from_config(settings: Settings, tensors: Collection[str]) -> Qwen3:
    return Qwen3(qwen_shape(settings.with_defaults(head_dim=128), tensors))
