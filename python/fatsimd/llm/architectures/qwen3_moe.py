"""Qwen3-MoE: Qwen3 in which each token goes through a few of many small FFNs."""

from collections.abc import Collection
from dataclasses import dataclass

from fatsimd._errors import FileError, UnsupportedError
from fatsimd.core.planner import Value
from fatsimd.llm.architectures.base import STORED_NAMES
from fatsimd.llm.architectures.blocks import Layer
from fatsimd.llm.architectures.qwen2 import qwen_shape
from fatsimd.llm.architectures.qwen3 import Qwen3
from fatsimd.llm.architectures.shape import gguf_shape
from fatsimd.llm.files.gguf_writer import Setting
from fatsimd.llm.files.hyperparameters import Settings

_PANEL_PAIR = 32  # an expert's rows must fill whole ones


@dataclass(frozen=True)
class Qwen3Moe(Qwen3):
    gguf_name = "qwen3moe"
    stored_names = STORED_NAMES | {"ffn_gate_inp": "mlp.gate"}

    experts: int
    chosen: int
    expert_ffn: int
    renormalize: bool = True
    dense: Collection[int] = ()  # the layers that have one plain FFN instead
    fused: bool = False  # a folder has one tensor for all gates and ups of a layer, not two for each expert

    def __post_init__(self) -> None:
        if self.chosen > self.experts:
            raise FileError(
                f"{self.shape.model}: the settings choose {self.chosen} of {self.experts} experts"
            )
        if self.expert_ffn % _PANEL_PAIR or self.shape.width % _PANEL_PAIR:
            raise UnsupportedError(
                f"{self.shape.model}: experts of {self.expert_ffn} by {self.shape.width} are not supported; "
                f"both must be multiples of {_PANEL_PAIR}"
            )

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        if layer.index in self.dense:
            return super().feed_forward(layer, x)
        graph, weights, name = layer.graph, layer.weights, f"{layer.prefix}ffn_{{}}_exps.weight".format
        size = self.experts, self.expert_ffn, x.width
        gate, up = (
            weights.experts(name(kind), *size, half if self.fused else None)
            for half, kind in enumerate(("gate", "up"))
        )
        down = weights.experts(name("down"), self.experts, x.width, self.expert_ffn)

        scores = graph.softmax(layer.linear(x, ffn_gate_inp=self.experts))
        picks, shares = graph.route(scores, self.chosen, renormalize=self.renormalize)
        h = graph.silu_gate(
            graph.experts(x, picks, gate, self.experts), graph.experts(x, picks, up, self.experts)
        )
        return graph.combine(graph.experts(h, picks, down, self.experts), shares)

    def stored_name(self, name: str) -> str:
        if not name.endswith("_exps.weight"):
            return super().stored_name(name)
        layer, kind = name.removesuffix("_exps.weight").split(".ffn_")
        fused = "down_proj" if kind == "down" else "gate_up_proj"
        return (
            f"{super().stored_name(layer)}.mlp.experts.{fused if self.fused else f'{{}}.{kind}_proj.weight'}"
        )

    def gguf_settings(self) -> dict[str, Setting]:
        if self.dense or not self.renormalize:
            raise self.unwritable("layers without experts" if self.dense else "norm_topk_prob = false")
        return {
            "expert_count": self.experts,
            "expert_used_count": self.chosen,
            "expert_feed_forward_length": self.expert_ffn,
        }


def from_gguf(settings: Settings, tensors: Collection[str]) -> Qwen3Moe:
    shape, chosen = gguf_shape(settings, tensors), settings.count("expert_used_count")
    settings.one_of("expert_weights_norm", True)
    expert_ffn = settings.count("expert_feed_forward_length", shape.ffn // chosen or None)
    return Qwen3Moe(shape, settings.count("expert_count"), chosen, expert_ffn)


def from_config(settings: Settings, tensors: Collection[str]) -> Qwen3Moe:
    settings = settings.with_defaults(num_key_value_heads=4, intermediate_size=6144)
    settings.one_of("use_sliding_window", False)
    shape = qwen_shape(settings, tensors)
    step, listed = settings.count("decoder_sparse_step", 1), settings.indices("mlp_only_layers")
    return Qwen3Moe(
        shape,
        experts=settings.count("num_experts", settings.count("num_local_experts", 128)),
        chosen=settings.count("num_experts_per_tok", 8),
        expert_ffn=settings.count("moe_intermediate_size", 768),
        renormalize=settings.one_of("norm_topk_prob", False, True),
        dense=[layer for layer in range(shape.layers) if layer in listed or (layer + 1) % step],
        fused=any(name.endswith("experts.gate_up_proj") for name in tensors),
    )
