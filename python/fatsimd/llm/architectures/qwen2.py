"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a window in the later layers."""

from collections.abc import Collection
from dataclasses import dataclass

from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import Architecture
from fatsimd.llm.architectures.blocks import Decoder
from fatsimd.llm.architectures.shape import Shape, config_shape, gguf_shape, sliding_layers
from fatsimd.llm.files.gguf_writer import Setting
from fatsimd.llm.files.hyperparameters import Settings
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.weights.tensors import Weights


@dataclass(frozen=True)
class Qwen2(Architecture):
    gguf_name = "qwen2"

    def forward(self, graph: Graph, weights: Weights) -> Value:
        decoder = Decoder(graph, weights, self.shape)
        rotate = decoder.rotation()
        x = decoder.embed()
        for layer in decoder.layers():
            qk, v = layer.qkv(layer.rmsnorm(x, "attn_norm"), bias=True)
            rotate(qk)
            x, h = layer.attend(x, qk, v)
            graph.add_to(x, layer.linear(h, attn_output=x.width))
            graph.add_to(x, layer.gated_ffn(layer.rmsnorm(x, "ffn_norm"), graph.silu_gate))
        return decoder.logits(decoder.ends.rmsnorm(x, "output_norm"))

    def gguf_settings(self) -> dict[str, Setting]:
        self.require_usual_heads()
        return {}


def from_gguf(settings: Settings, tensors: Collection[str]) -> Qwen2:
    return Qwen2(gguf_shape(settings, tensors))


def from_config(settings: Settings, tensors: Collection[str]) -> Qwen2:
    return Qwen2(qwen_shape(settings, tensors))


def qwen_shape(settings: Settings, tensors: Collection[str]) -> Shape:
    settings = settings.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096, max_window_layers=28
    )
    settings.one_of("hidden_act", "silu")
    shape = config_shape(settings, tensors)
    sliding = sliding_layers(settings, shape.layers)
    if not settings.one_of("use_sliding_window", False, True):
        return shape
    first = settings.optional_count("max_window_layers")
    sliding = sliding or [layer >= first for layer in range(shape.layers)]
    return shape.with_window(settings.optional_count("sliding_window"), sliding)
