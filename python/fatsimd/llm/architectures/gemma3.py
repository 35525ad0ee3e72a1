"""Gemma 3's text model: Gemma 2 with norms on q and k instead of capped scores, and five window layers, with
a RoPE of their own, to each full one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from fatsimd._errors import UnsupportedError
from fatsimd.core.planner import Value
from fatsimd.llm.architectures.blocks import Decoder, Layer
from fatsimd.llm.architectures.gemma2 import Gemma2, gemma_shape
from fatsimd.llm.architectures.shape import gguf_shape
from fatsimd.llm.files.gguf_writer import Setting
from fatsimd.llm.files.hyperparameters import Settings
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.graph.rope import Rope, config_rope
from fatsimd.llm.weights.tensors import Weights


@dataclass(frozen=True)
class Gemma3(Gemma2):
    gguf_name = "gemma3"
    period = 6
    layers_of_27b = 62

    window_rope: Rope

    def forward(self, graph: Graph, weights: Weights) -> Value:
        weights.skip_all(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
        return super().forward(graph, weights)

    def placing(self, decoder: Decoder) -> Callable[[Layer, Value], None]:
        rotate_full, rotate_window = decoder.rotation(), decoder.rotation(self.window_rope)

        def place(layer: Layer, qk: Value) -> None:
            layer.norm_heads(qk)
            (rotate_window if layer.window else rotate_full)(qk)

        return place

    def gguf_settings(self) -> dict[str, Setting]:
        if self.window_rope.kind != "default":
            raise self.unwritable("a scaled RoPE in the window layers")
        return self.common_gguf_settings() | {"rope.freq_base_swa": self.window_rope.base}


def from_gguf(settings: Settings, tensors: Collection[str]) -> Gemma3:
    shape = Gemma3.gguf_windows(
        settings, gguf_shape(settings, tensors), settings.optional_count("attention.sliding_window")
    )
    window_rope = Rope(shape.head_size, settings.positive("rope.freq_base_swa", 1e4))
    return Gemma3(
        shape,
        0,
        Gemma3.gguf_query_scalar(shape),
        0,
        settings.optional("final_logit_softcapping"),
        window_rope,
    )


def from_config(settings: Settings, tensors: Collection[str]) -> Gemma3:
    if "text_config" in settings.stored:  # the folder also has a vision tower
        tied = settings.one_of("tie_word_embeddings", True, False)
        settings = settings.section("text_config").overriding(tie_word_embeddings=tied)
        settings.one_of("final_logit_softcapping", None)  # transformers ignores it in such a folder
    settings = settings.with_defaults(max_position_embeddings=131072, rope_theta=1e6)
    settings.one_of("attn_logit_softcapping", None)  # transformers ignores it, and Google's code does not
    ropes = settings.section("rope_parameters")
    if set(ropes.stored) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(
            f"{ropes.model}: only full_attention and sliding_attention are supported in it"
        )
    full = settings.overriding(rope_parameters=ropes.get("full_attention"))
    shape = gemma_shape(full, tensors, settings.count("sliding_window_pattern", Gemma3.period))
    local = {
        "rope_parameters": ropes.get("sliding_attention"),
        "rope_theta": settings.positive("rope_local_base_freq", 1e4),
    }
    window_rope = config_rope(Settings(settings.model, local), shape.head_size, shape.context)
    scalar, cap = (
        settings.positive("query_pre_attn_scalar", 256),
        settings.optional("final_logit_softcapping"),
    )
    return Gemma3(shape, 1, scalar, 0, cap, window_rope)
