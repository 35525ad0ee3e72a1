"""One file for each architecture: its settings and its forward pass. base.py and blocks.py have the rest."""

import importlib
from typing import cast

from fatsimd._errors import UnsupportedError
from fatsimd.llm.architectures.base import Architecture
from fatsimd.llm.files.checkpoint import Checkpoint
from fatsimd.llm.files.hyperparameters import Settings

# The module for each general.architecture of a GGUF, and for each model_type of a config.json.
_EITHER = {name: name for name in ("llama", "smollm3", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2")}
_MODULES = {
    "gguf": _EITHER | {"qwen3moe": "qwen3_moe"},
    "safetensors": _EITHER | {"mistral": "mistral", "qwen3_moe": "qwen3_moe", "gemma3_text": "gemma3"},
}


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    name, modules = checkpoint.architecture, _MODULES[checkpoint.kind]
    if name not in modules:
        raise UnsupportedError(
            f"{checkpoint.name}: the architecture {name!r:.60} is not supported; "
            f"fatsimd runs {', '.join(modules)}"
        )
    module = importlib.import_module(f"{__name__}.{modules[name]}")  # a start should not pay for them all
    settings = Settings(checkpoint.name, checkpoint.settings, f"{name}." if checkpoint.kind == "gguf" else "")
    if checkpoint.kind == "gguf":
        architecture: Architecture = module.from_gguf(settings, checkpoint.tensors)
        settings.check_all_read()
        return architecture
    settings.one_of("quantization_config", False)
    return cast(Architecture, module.from_config(settings, checkpoint.tensors))
