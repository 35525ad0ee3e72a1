"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a window in the later layers."""

from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import Architecture
from fatsimd.llm.architectures.blocks import Decoder
from fatsimd.llm.architectures.hyperparameters import Hyperparameters
from fatsimd.llm.architectures.shape import Shape, read_shape, sliding_layers
from fatsimd.llm.graph.causal import CausalGraph
from fatsimd.llm.weights.tensors import Weights


class Qwen2(Architecture):
    gguf_name = "qwen2"
    config_defaults = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    gguf_any_head_size = False

    def read_shape(self, hp: Hyperparameters) -> Shape:
        shape = read_shape(hp)
        if hp.is_gguf:
            return shape
        sliding = sliding_layers(hp, shape.layers)
        if not hp.one_of("use_sliding_window", False, True):
            return shape
        first = hp.optional_count("max_window_layers")
        sliding = sliding or [layer >= first for layer in range(shape.layers)]
        return shape.with_window(hp.optional_count("sliding_window"), sliding)

    def forward(self, graph: CausalGraph, weights: Weights) -> Value:
        decoder = Decoder(graph, weights, self.shape)
        rope = decoder.rope()
        x = decoder.embed()
        for layer in decoder.layers():
            qk, v = layer.qkv(layer.rmsnorm(x, "attn_norm"), bias=True)
            rope(qk)
            x, h = layer.attend(x, qk, v)
            graph.add_to(x, layer.linear(h, attn_output=x.width))
            graph.add_to(x, layer.gated_ffn(layer.rmsnorm(x, "ffn_norm"), graph.silu_gate))
        return decoder.logits(decoder.rmsnorm(x, "output_norm"))
