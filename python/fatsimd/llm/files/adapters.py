"""Recognizes a PEFT adapter among a model's files.

transformers applies one that lies beside the base weights, so running those alone would run another model.
"""

from collections.abc import Container

from fatsimd._errors import UnsupportedError

_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"


def refuse_adapter(model: str, files: Container[str]) -> None:
    if found := [file for file in _FILES if file in files]:
        raise UnsupportedError(
            f"{model}: holds a PEFT adapter ({', '.join(found)}), which fatsimd does not apply; merge it "
            "into the base model with PEFT's merge_and_unload, or give a folder without those files"
        )
