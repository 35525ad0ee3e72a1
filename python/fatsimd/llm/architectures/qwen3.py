"""Qwen3: Qwen2 without the biases, with an RMSNorm on each head of q and k, and a head size of its own."""

from fatsimd.core.planner import Value
from fatsimd.llm.architectures.blocks import Decoder, Layer
from fatsimd.llm.architectures.qwen2 import Qwen2
from fatsimd.llm.graph.causal import CausalGraph
from fatsimd.llm.weights.tensors import Weights


class Qwen3(Qwen2):
    gguf_name = "qwen3"
    config_defaults = Qwen2.config_defaults | {"head_dim": 128}
    gguf_any_head_size = True

    def forward(self, graph: CausalGraph, weights: Weights) -> Value:
        decoder = Decoder(graph, weights, self.shape)
        rope = decoder.rope()
        x = decoder.embed()
        for layer in decoder.layers():
            qk, v = layer.qkv(layer.rmsnorm(x, "attn_norm"))
            layer.qk_norm(qk)
            rope(qk)
            x, h = layer.attend(x, qk, v)
            graph.add_to(x, layer.linear(h, attn_output=x.width))
            graph.add_to(x, self.feed_forward(layer, layer.rmsnorm(x, "ffn_norm")))
        return decoder.logits(decoder.rmsnorm(x, "output_norm"))

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        return layer.gated_ffn(x, layer.graph.silu_gate)
