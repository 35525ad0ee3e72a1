"""Small seeded models of every architecture, made and run by transformers."""

import copy
import json
import shutil
from typing import NamedTuple

import numpy as np

import ggufs
import needs

WINDOW = 37
IDS = np.random.default_rng(3).integers(0, len(ggufs.TOKENS), 2001).tolist()

_COMMON = {
    "vocab_size": len(ggufs.TOKENS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ggufs.BOS),
}
_LLAMA = {"intermediate_size": 96, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
_ORIGINAL = "original_max_position_embeddings"
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    _ORIGINAL: 256,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, _ORIGINAL: 512}
_LONG = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
    "long_factor": [1.2, 2.0, 3.0, 5.0, 9.0, 20.0],
}
_MOE = {"head_dim": 32, "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 4.0,
}
_GEMMA3 = _GEMMA | {
    "num_hidden_layers": 7,
    "rope_theta": 1e5,
    "rope_local_base_freq": 500.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}

# Each one's model_type and hyperparameters, under the keys that published checkpoints use.
CASES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_theta": 5e4, "rope_scaling": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 24}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "qwen2": ("qwen2", {"rope_scaling": _YARN, "sliding_window": WINDOW, "use_sliding_window": False}),
    "qwen2_window": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_theta": 1e6, "tie_word_embeddings": True}),
    "qwen3_yarn": (
        "qwen3",
        {"head_dim": 32, "rope_scaling": _YARN | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.3}},
    ),
    "qwen3_moe": ("qwen3_moe", _MOE | {"norm_topk_prob": True}),
    "qwen3_moe_mixed": (
        "qwen3_moe",
        _MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    ),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3_pattern": (
        "gemma3_text",
        _GEMMA3 | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20},
    ),
    "phi3": ("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 0.5}),
    "phi3_long": ("phi3", {"rope_scaling": _LONG, _ORIGINAL: 64, "partial_rotary_factor": 0.75}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "n_inner": 96}),
}


class Saved(NamedTuple):
    folder: object  # as today's transformers writes it
    published: dict  # its config.json as older ones wrote it
    model: object
    ids: list
    logits: np.ndarray

    def error(self, logits):
        """The largest, in standard deviations of transformers' logits."""
        return np.abs(logits - self.logits).max() / self.logits.std()

    def with_config(self, folder, **changes):
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.published | changes))
        return folder


def logits_of(model, ids):
    torch = needs.module("torch")
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def randomize(model):
    """Attention is then far from uniform, so positions matter, and no norm or bias is neutral."""
    torch = needs.module("torch")
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or name.endswith("bias"):
            torch.nn.init.normal_(parameter, 0, 0.15)
        else:
            torch.nn.init.normal_(parameter, 0 if "gemma" in model.config.model_type else 1, 0.2)
    return model.eval()


def save_tokenizer(folder):
    ids = {token: id for id, token in enumerate(ggufs.TOKENS)}
    flags = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}
    bytes_step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "model": {"type": "BPE", "vocab": ids, "merges": ggufs.MERGES},
        "added_tokens": [{"id": ids[token], "content": token, **flags} for token in ggufs.CONTROLS],
        "pre_tokenizer": bytes_step,
        "decoder": bytes_step,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def save(case, folder):
    transformers, (kind, own) = needs.module("transformers"), CASES[case]
    common = {key: value for key, value in _COMMON.items() if "token" in key or key == "vocab_size"}
    settings = (common if kind == "gpt2" else _COMMON | _LLAMA) | own
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
    # Only the eager attention applies a soft cap.
    model = randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder, max_shard_size="200KB")
    save_tokenizer(folder)
    ids = IDS if case == "llama3" else IDS[:150]  # more than a page of the cache, and than any window
    return Saved(folder, {"model_type": kind, **settings}, model, ids, logits_of(model, ids))
