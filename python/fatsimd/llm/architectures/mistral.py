"""Mistral: Llama with a sliding window in every layer, or, in Ministral, in some. GGUF stores it as llama."""

from fatsimd.llm.architectures.hyperparameters import Hyperparameters
from fatsimd.llm.architectures.llama import Llama
from fatsimd.llm.architectures.shape import Shape, read_shape, sliding_layers


class Mistral(Llama):
    config_defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}

    def read_shape(self, hp: Hyperparameters) -> Shape:
        shape = read_shape(hp)
        return shape.with_window(hp.optional_count("sliding_window"), sliding_layers(hp, shape.layers))
