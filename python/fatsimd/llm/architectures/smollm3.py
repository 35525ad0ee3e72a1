"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from fatsimd.llm.architectures.base import CONFIG_SUPPORTED, SILU, Architecture
from fatsimd.llm.architectures.hyperparameters import Hyperparameters
from fatsimd.llm.architectures.llama import Llama
from fatsimd.llm.architectures.shape import Shape, all_but_every, read_shape

_PERIOD = 4  # the only one that every llama.cpp runs


class SmolLM3(Llama):
    gguf_name = "smollm3"
    config_defaults = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    config_supported = CONFIG_SUPPORTED | SILU | {"use_sliding_window": (False,)}
    gguf_rope_kinds = Architecture.gguf_rope_kinds

    def __init__(self, hp: Hyperparameters) -> None:
        super().__init__(hp)
        if hp.is_gguf:
            listed, period = hp.by_layer("attention.rope_pattern", self.layers, False, True), _PERIOD
        else:
            hp.by_layer("layer_types", self.layers, "full_attention")
            listed = hp.by_layer("no_rope_layers", self.layers, 0, 1)  # despite the name, 1 means RoPE
            period = hp.count("no_rope_layer_interval", _PERIOD)
        self._has_rope: list[bool] = listed or all_but_every(period, self.layers)
        self.layers_without_rope = {layer for layer, rotates in enumerate(self._has_rope) if not rotates}

    def read_shape(self, hp: Hyperparameters) -> Shape:
        return read_shape(hp)  # without Llama's window

    def check_writable(self) -> None:
        super().check_writable()
        if self._has_rope != all_but_every(_PERIOD, self.layers):
            raise self.unwritable("these no_rope_layers")
