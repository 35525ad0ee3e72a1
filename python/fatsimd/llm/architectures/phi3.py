"""Phi-3 and Phi-4: Llama with q, k and v in one matrix and gate and up in another, a RoPE that may be partial
or long, and perhaps a window."""

from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import STORED_NAMES, Architecture
from fatsimd.llm.architectures.blocks import Decoder
from fatsimd.llm.architectures.hyperparameters import Hyperparameters
from fatsimd.llm.architectures.shape import Shape, read_shape
from fatsimd.llm.graph.causal import CausalGraph
from fatsimd.llm.weights.tensors import Weights


class Phi3(Architecture):
    gguf_name = "phi3"
    stored_names = STORED_NAMES | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    config_defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    gguf_rope_kinds = "default", "longrope"
    gguf_any_head_size = False

    def read_shape(self, hp: Hyperparameters) -> Shape:
        window = hp.optional_count("attention.sliding_window" if hp.is_gguf else "sliding_window")
        return read_shape(hp, partial_rotary=True).with_window(window)

    def forward(self, graph: CausalGraph, weights: Weights) -> Value:
        decoder = Decoder(graph, weights, self.shape)
        rope = decoder.rope()
        x = decoder.embed()
        for layer in decoder.layers():
            qk, v = layer.qkv(layer.rmsnorm(x, "attn_norm"), fused=True)
            rope(qk)
            x, h = layer.attend(x, qk, v)
            graph.add_to(x, layer.linear(h, attn_output=x.width))
            graph.add_to(x, layer.gated_ffn(layer.rmsnorm(x, "ffn_norm"), graph.silu_gate, fused=True))
        return decoder.logits(decoder.rmsnorm(x, "output_norm"))

    def gguf_sliding_layers(self) -> list[bool]:
        return [True] * self.layers
