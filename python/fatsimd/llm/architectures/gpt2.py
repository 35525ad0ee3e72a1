"""GPT-2: learned positions, LayerNorm, biases everywhere, and an FFN without a gate."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from fatsimd._errors import ArgumentError
from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import STORED_NAMES, Architecture
from fatsimd.llm.architectures.blocks import Decoder
from fatsimd.llm.architectures.shape import (
    Shape,
    gguf_shape,
    prefix_of,
)
from fatsimd.llm.files.gguf_writer import Setting
from fatsimd.llm.files.hyperparameters import Settings
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.weights.tensors import Weights

_EPSILON = "attention.layer_norm_epsilon"


@dataclass(frozen=True)
class Gpt2(Architecture):
    gguf_name = "gpt2"
    stored_names = STORED_NAMES | {
        "token_embd": "wte",
        "position_embd": "wpe",
        "blk": "h",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
        "output_norm": "ln_f",
    }

    transposed: bool  # transformers keeps the layers' matrices as [input, output]

    def forward(self, graph: Graph, weights: Weights) -> Value:
        decoder, shape = Decoder(graph, weights, self.shape), self.shape
        weights.skip_all(r".*\.attn\.(masked_)?bias")  # causal masks, which older files hold
        x = decoder.embed()
        graph.add_to(
            x,
            graph.embed(weights.matrix("position_embd.weight", shape.context, shape.width), graph.positions),
        )
        for layer in decoder.layers():
            linear = functools.partial(layer.linear, bias=True, transposed=self.transposed)
            qk, v = layer.qkv(
                layer.layernorm(x, "attn_norm"), fused=True, bias=True, transposed=self.transposed
            )
            x, h = layer.attend(x, qk, v)
            graph.add_to(x, linear(h, attn_output=x.width))
            h = graph.gelu(linear(layer.layernorm(x, "ffn_norm"), ffn_up=shape.ffn))
            graph.add_to(x, linear(h, ffn_down=x.width))
        return decoder.logits(decoder.ends.layernorm(x, "output_norm"))

    def notes(self, context: int) -> list[str]:
        if context > self.context:
            raise ArgumentError(
                f"{self.shape.model}: has learned {self.context} positions and no more, "
                f"so the context cannot be {context}"
            )
        return []

    def gguf_settings(self) -> dict[str, Setting]:
        return {_EPSILON: self.shape.epsilon}


def from_gguf(settings: Settings, tensors: Collection[str]) -> Gpt2:
    return Gpt2(gguf_shape(settings, tensors, epsilon=_EPSILON, rotary=False), transposed=False)


def from_config(settings: Settings, tensors: Collection[str]) -> Gpt2:
    settings.one_of("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    settings.one_of("scale_attn_weights", True)
    for feature in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        settings.one_of(feature, False)
    width, heads = settings.count("n_embd"), settings.count("n_head")
    shape = Shape(
        model=settings.model,
        layers=settings.layers("n_layer"),
        context=settings.count("n_positions", 1024),
        width=width,
        ffn=settings.count("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=settings.head_size("head_dim", width // heads),
        epsilon=settings.positive("layer_norm_epsilon", 1e-5),
        rope=None,
        tied=settings.one_of("tie_word_embeddings", True, False),
        body=prefix_of("wte.weight", tensors, "transformer."),
    )
    return Gpt2(shape, transposed=True)
