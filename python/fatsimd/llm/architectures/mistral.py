"""Mistral: Llama with one sliding window in every layer. GGUF stores it as llama."""

from collections.abc import Collection
from dataclasses import replace

from fatsimd.llm.architectures import llama
from fatsimd.llm.architectures.shape import sliding_layers
from fatsimd.llm.files.hyperparameters import Settings


def from_config(settings: Settings, tensors: Collection[str]) -> llama.Llama:
    settings = settings.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    model = llama.from_config(settings, tensors)
    # Ministral's windows are in some layers only.
    sliding = sliding_layers(settings, model.layers)
    return replace(model, shape=model.shape.with_window(settings.optional_count("sliding_window"), sliding))
