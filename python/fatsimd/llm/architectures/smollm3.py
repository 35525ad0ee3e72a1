"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fatsimd.llm.architectures import llama
from fatsimd.llm.architectures.base import Architecture
from fatsimd.llm.architectures.shape import (
    all_but_every,
    gguf_shape,
)
from fatsimd.llm.files.gguf_writer import Setting
from fatsimd.llm.files.hyperparameters import Settings

_PERIOD = 4  # the only one that every llama.cpp runs


@dataclass(frozen=True)
class SmolLM3(llama.Llama):
    gguf_name = "smollm3"
    gguf_scalings = Architecture.gguf_scalings

    rotating: Sequence[bool]

    def rotates(self, layer: int) -> bool:
        return self.rotating[layer]

    def gguf_settings(self) -> dict[str, Setting]:
        if self.rotating != all_but_every(_PERIOD, self.layers):
            raise self.unwritable("these no_rope_layers")
        return {}


def from_gguf(settings: Settings, tensors: Collection[str]) -> SmolLM3:
    shape = gguf_shape(settings, tensors)
    listed = settings.by_layer("attention.rope_pattern", shape.layers, False, True)
    return SmolLM3(shape, rope_pairs=True, rotating=listed or all_but_every(_PERIOD, shape.layers))


def from_config(settings: Settings, tensors: Collection[str]) -> SmolLM3:
    settings = settings.with_defaults(
        num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True
    )
    settings.one_of("use_sliding_window", False)
    shape = llama.from_config(settings, tensors).shape
    settings.by_layer("layer_types", shape.layers, "full_attention")
    listed = settings.by_layer(
        "no_rope_layers", shape.layers, 0, 1
    )  # despite the name, 1 is a layer with RoPE
    period = settings.count("no_rope_layer_interval", _PERIOD)
    return SmolLM3(shape, rope_pairs=False, rotating=listed or all_but_every(period, shape.layers))
