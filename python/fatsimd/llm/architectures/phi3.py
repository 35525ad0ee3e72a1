"""Phi-3 and Phi-4: Llama with q, k and v in one matrix and gate and up in another, a RoPE that may be partial
or long, and perhaps a window."""

from fatsimd.llm.architectures.base import STORED_NAMES
from fatsimd.llm.architectures.hyperparameters import Hyperparameters
from fatsimd.llm.architectures.llama import Llama
from fatsimd.llm.architectures.shape import Shape, read_shape


class Phi3(Llama):
    gguf_name = "phi3"
    stored_names = STORED_NAMES | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    config_defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    gguf_rope_kinds = "default", "longrope"
    gguf_any_head_size = False
    fused = True

    def read_shape(self, hp: Hyperparameters) -> Shape:
        window = hp.optional_count("attention.sliding_window" if hp.is_gguf else "sliding_window")
        return read_shape(hp, partial_rotary=True).with_window(window)
