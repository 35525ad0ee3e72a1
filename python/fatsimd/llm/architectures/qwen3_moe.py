"""Qwen3-MoE: Qwen3 in which each token goes through a few of many small FFNs."""

from fatsimd import _native
from fatsimd._errors import FileError, UnsupportedError
from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import CONFIG_SUPPORTED, GGUF_SUPPORTED, SILU, STORED_NAMES
from fatsimd.llm.architectures.blocks import Layer
from fatsimd.llm.architectures.hyperparameters import Hyperparameters
from fatsimd.llm.architectures.qwen2 import Qwen2
from fatsimd.llm.architectures.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    gguf_name = "qwen3moe"
    stored_names = STORED_NAMES | {"ffn_gate_inp": "mlp.gate"}
    config_defaults = Qwen2.config_defaults | {"num_key_value_heads": 4, "intermediate_size": 6144}
    config_supported = CONFIG_SUPPORTED | SILU | {"use_sliding_window": (False,)}
    gguf_supported = GGUF_SUPPORTED | {"expert_weights_norm": (True,)}

    def __init__(self, hp: Hyperparameters) -> None:
        super().__init__(hp)
        gguf, width = hp.is_gguf, self.shape.width
        usual_experts = None if gguf else hp.count("num_local_experts", 128)
        self.experts = hp.read(hp.count, "expert_count", "num_experts", usual_experts)
        self.top_k = hp.read(hp.count, "expert_used_count", "num_experts_per_tok", None if gguf else 8)
        usual_ffn = (self.shape.ffn // self.top_k or None) if gguf else 768
        self.expert_ffn = hp.read(hp.count, "expert_feed_forward_length", "moe_intermediate_size", usual_ffn)
        self.renormalize, self.fused = True, False
        self.dense_layers: list[int] = []  # that have one plain FFN instead of experts
        if not gguf:
            self.renormalize = hp.one_of("norm_topk_prob", False, True)
            self.fused = any(name.endswith("experts.gate_up_proj") for name in hp.tensors)
            step, listed = hp.count("decoder_sparse_step", 1), hp.indices("mlp_only_layers")
            self.dense_layers = [i for i in range(self.layers) if i in listed or (i + 1) % step]
        if self.top_k > self.experts:
            raise FileError(f"{hp.model}: the settings choose {self.top_k} of {self.experts} experts")
        unit = _native.constants().panel_pair_rows  # each expert must fill whole pairs of packed panels
        if self.expert_ffn % unit or width % unit:
            raise UnsupportedError(
                f"{hp.model}: experts of {self.expert_ffn} by {width} are not supported; "
                f"both must be multiples of {unit}"
            )

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        if layer.index in self.dense_layers:
            return super().feed_forward(layer, x)
        graph, weights, count, ffn = layer.graph, layer.weights, self.experts, self.expert_ffn
        first_half, second_half = (0, 1) if self.fused else (None, None)  # of gate_up_proj
        gate = weights.experts(f"{layer.prefix}ffn_gate_exps.weight", count, ffn, x.width, first_half)
        up = weights.experts(f"{layer.prefix}ffn_up_exps.weight", count, ffn, x.width, second_half)
        down = weights.experts(f"{layer.prefix}ffn_down_exps.weight", count, x.width, ffn)

        scores = graph.softmax(layer.linear(x, ffn_gate_inp=count))
        picks, shares = graph.route(scores, self.top_k, renormalize=self.renormalize)
        h = graph.silu_gate(graph.experts(x, picks, gate, count), graph.experts(x, picks, up, count))
        return graph.combine(graph.experts(h, picks, down, count), shares)

    def stored_name(self, name: str) -> str:
        if not name.endswith("_exps.weight"):
            return super().stored_name(name)
        layer, kind = name.removesuffix("_exps.weight").split(".ffn_")
        prefix = f"{super().stored_name(layer)}.mlp.experts."
        if self.fused:
            return prefix + ("down_proj" if kind == "down" else "gate_up_proj")
        return prefix + "{}." + f"{kind}_proj.weight"  # {} stands for the expert's number

    def check_writable(self) -> None:
        super().check_writable()
        if self.dense_layers or not self.renormalize:
            raise self.unwritable("layers without experts" if self.dense_layers else "norm_topk_prob = false")
