"""Phi-3 and Phi-4: Llama with q, k and v in one matrix and gate and up in another, a RoPE that may be partial
or long, and perhaps a window."""

from collections.abc import Collection
from dataclasses import dataclass

from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import STORED_NAMES, Architecture
from fatsimd.llm.architectures.blocks import Decoder
from fatsimd.llm.architectures.shape import config_shape, gguf_shape
from fatsimd.llm.files.gguf_writer import Setting
from fatsimd.llm.files.hyperparameters import Settings
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.weights.tensors import Weights


@dataclass(frozen=True)
class Phi3(Architecture):
    gguf_name = "phi3"
    stored_names = STORED_NAMES | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    gguf_scalings = "default", "longrope"

    def forward(self, graph: Graph, weights: Weights) -> Value:
        decoder = Decoder(graph, weights, self.shape)
        rotate = decoder.rotation()
        x = decoder.embed()
        for layer in decoder.layers():
            qk, v = layer.qkv(layer.rmsnorm(x, "attn_norm"), fused=True)
            rotate(qk)
            x, h = layer.attend(x, qk, v)
            graph.add_to(x, layer.linear(h, attn_output=x.width))
            graph.add_to(x, layer.gated_ffn(layer.rmsnorm(x, "ffn_norm"), graph.silu_gate, fused=True))
        return decoder.logits(decoder.ends.rmsnorm(x, "output_norm"))

    def gguf_sliding(self) -> list[bool]:
        return [True] * self.layers

    def gguf_settings(self) -> dict[str, Setting]:
        self.require_usual_heads()
        return {}


def from_gguf(settings: Settings, tensors: Collection[str]) -> Phi3:
    return Phi3(
        gguf_shape(settings, tensors).with_window(settings.optional_count("attention.sliding_window"))
    )


def from_config(settings: Settings, tensors: Collection[str]) -> Phi3:
    settings = settings.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    settings.one_of("hidden_act", "silu")
    shape = config_shape(settings, tensors, partial_rotary=True)
    return Phi3(shape.with_window(settings.optional_count("sliding_window")))
