"""Llama 2 and 3, and the models that share their shape, such as SmolLM2 and TinyLlama."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import Architecture
from fatsimd.llm.architectures.blocks import Decoder
from fatsimd.llm.architectures.shape import config_shape, gguf_shape
from fatsimd.llm.files.hyperparameters import Settings
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.weights.tensors import Weights


@dataclass(frozen=True)
class Llama(Architecture):
    gguf_name = "llama"
    gguf_scalings = (*Architecture.gguf_scalings, "llama3")

    rope_pairs: bool  # GGUF orders the rows of q and k so that RoPE rotates neighbours

    def forward(self, graph: Graph, weights: Weights) -> Value:
        decoder = Decoder(graph, weights, self.shape)
        rotate = decoder.rotation(pairs=self.rope_pairs)
        x = decoder.embed()
        for layer in decoder.layers():
            qk, v = layer.qkv(layer.rmsnorm(x, "attn_norm"))
            if self.rotates(layer.index):
                rotate(qk)
            x, h = layer.attend(x, qk, v)
            graph.add_to(x, layer.linear(h, attn_output=x.width))
            graph.add_to(x, layer.gated_ffn(layer.rmsnorm(x, "ffn_norm"), graph.silu_gate))
        return decoder.logits(decoder.ends.rmsnorm(x, "output_norm"))

    def rotates(self, layer: int) -> bool:
        return True

    def gguf_sliding(self) -> list[bool]:
        return [True] * self.layers

    def gguf_row_order(self, name: str) -> Sequence[int]:
        if not name.endswith(("attn_q.weight", "attn_k.weight")):
            return (0,)
        half = self.shape.head_size // 2
        return [row for first in range(half) for row in (first, first + half)]


def from_gguf(settings: Settings, tensors: Collection[str]) -> Llama:
    """Mistral's files are of this architecture too."""
    settings.one_of("expert_count", 0)
    window = settings.optional_count("attention.sliding_window")
    return Llama(gguf_shape(settings, tensors).with_window(window), rope_pairs=True)


def from_config(settings: Settings, tensors: Collection[str]) -> Llama:
    settings.one_of("hidden_act", "silu")
    return Llama(config_shape(settings, tensors), rope_pairs=False)
