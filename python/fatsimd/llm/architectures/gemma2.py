"""Gemma 2: a scaled embedding, norms after attention and the FFN too, a GELU gate, a window in every other
layer, and soft caps on attention's scores and on the logits."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ClassVar

from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import STORED_NAMES, Architecture
from fatsimd.llm.architectures.blocks import Decoder, Layer
from fatsimd.llm.architectures.shape import (
    Shape,
    all_but_every,
    config_shape,
    gguf_shape,
    sliding_layers,
)
from fatsimd.llm.files.gguf_writer import Setting
from fatsimd.llm.files.hyperparameters import Settings
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.weights.tensors import Weights


@dataclass(frozen=True)
class Gemma2(Architecture):
    gguf_name = "gemma2"
    stored_names = STORED_NAMES | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    period: ClassVar[int] = 2  # of the layers without a window
    layers_of_27b: ClassVar[int] = 46

    norm_offset: float  # a norm's weight is 1 + w. A GGUF holds that sum
    query_scalar: float  # scores are divided by its root
    score_cap: float
    logit_cap: float

    def forward(self, graph: Graph, weights: Weights) -> Value:
        decoder = Decoder(graph, weights, self.shape, self.norm_offset)
        place = self.placing(decoder)
        x = graph.scale(decoder.embed(), math.sqrt(self.shape.width))
        for layer in decoder.layers():
            qk, v = layer.qkv(layer.rmsnorm(x, "attn_norm"))
            place(layer, qk)
            x, h = layer.attend(x, qk, v, 1 / math.sqrt(self.query_scalar), self.score_cap)
            graph.add_to(x, layer.rmsnorm(layer.linear(h, attn_output=x.width), "post_attention_norm"))
            h = layer.gated_ffn(layer.rmsnorm(x, "ffn_norm"), graph.gelu_gate)
            graph.add_to(x, layer.rmsnorm(h, "post_ffw_norm"))
        logits = decoder.logits(decoder.ends.rmsnorm(x, "output_norm"))
        return graph.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def placing(self, decoder: Decoder) -> Callable[[Layer, Value], None]:
        """What a layer does to q and k before it attends."""
        rotate = decoder.rotation()
        return lambda layer, qk: rotate(qk)

    @classmethod
    def gguf_query_scalar(cls, shape: Shape) -> int:
        """GGUF has no key for it. Only the 27B model's is not the head size."""
        return shape.width // shape.heads if shape.layers == cls.layers_of_27b else shape.head_size

    @classmethod
    def gguf_windows(cls, settings: Settings, shape: Shape, window: int) -> Shape:
        key = "attention.sliding_window_pattern"
        if isinstance(settings.get(key), list):
            return shape.with_window(window, settings.by_layer(key, shape.layers, False, True))
        return shape.with_window(window, all_but_every(settings.count(key, cls.period), shape.layers))

    def gguf_sliding(self) -> list[bool]:
        return all_but_every(self.period, self.layers)

    def gguf_settings(self) -> dict[str, Setting]:
        if not (self.shape.tied and self.score_cap and self.logit_cap and self.shape.windows):
            raise self.unwritable("an untied head, or a model without its window or a soft cap")
        return self.common_gguf_settings() | {"attn_logit_softcapping": self.score_cap}

    def common_gguf_settings(self) -> dict[str, Setting]:
        if self.query_scalar != self.gguf_query_scalar(self.shape):
            raise self.unwritable(f"query_pre_attn_scalar = {self.query_scalar:g}")
        return {"final_logit_softcapping": self.logit_cap} if self.logit_cap else {}


def from_gguf(settings: Settings, tensors: Collection[str]) -> Gemma2:
    shape = Gemma2.gguf_windows(
        settings, gguf_shape(settings, tensors), settings.count("attention.sliding_window", 4096)
    )
    if shape.rope:
        settings.one_of("rope.freq_base_swa", shape.rope.base)
    caps = settings.positive("attn_logit_softcapping", 50), settings.positive("final_logit_softcapping", 30)
    return Gemma2(shape, 0, Gemma2.gguf_query_scalar(shape), *caps)


def from_config(settings: Settings, tensors: Collection[str]) -> Gemma2:
    settings = settings.with_defaults(
        max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    caps = settings.optional("attn_logit_softcapping"), settings.optional("final_logit_softcapping")
    return Gemma2(
        gemma_shape(settings, tensors, Gemma2.period),
        1,
        settings.positive("query_pre_attn_scalar", 256),
        *caps,
    )


def gemma_shape(settings: Settings, tensors: Collection[str], period: int) -> Shape:
    """Published configs lean on these defaults."""
    settings = settings.with_defaults(
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    settings.one_of("hidden_activation", "gelu_pytorch_tanh")
    shape = config_shape(settings, tensors)
    sliding = sliding_layers(settings, shape.layers) or all_but_every(period, shape.layers)
    return shape.with_window(settings.optional_count("sliding_window"), sliding)
