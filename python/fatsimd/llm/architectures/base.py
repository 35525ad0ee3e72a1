"""What the loader and the quantizer ask of an architecture, and the answers that most give."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from fatsimd._errors import UnsupportedError
from fatsimd.core.planner import Value
from fatsimd.llm.architectures.shape import Shape
from fatsimd.llm.files.gguf_writer import Setting
from fatsimd.llm.graph.builder import Graph
from fatsimd.llm.graph.rope import LONG
from fatsimd.llm.weights.tensors import Weights

# From the words of GGUF's names to those of safetensors files.
STORED_NAMES = {
    "token_embd": "embed_tokens",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "output_norm": "norm",
    "output": "lm_head",
}


@dataclass(frozen=True)
class Architecture(ABC):
    """One model's checked settings, and what to do with them."""

    gguf_name: ClassVar[str]
    stored_names: ClassVar[Mapping[str, str]] = STORED_NAMES
    gguf_scalings: ClassVar[tuple[str, ...]] = "default", "linear", "yarn"  # that llama.cpp applies to it

    shape: Shape

    @abstractmethod
    def forward(self, graph: Graph, weights: Weights) -> Value:
        """Writes the forward pass, and returns the logits."""

    @property
    def layers(self) -> int:
        return self.shape.layers

    @property
    def context(self) -> int:
        """The positions that it was trained for."""
        return self.shape.context

    def notes(self, context: int) -> list[str]:
        """What the results owe to the context that the model is loaded with."""
        if not (rope := self.shape.rope) or rope.kind != "longrope":
            return []
        which, side = ("long", "over") if rope.table_for(context) == LONG else ("short", "within")
        return [
            f"long RoPE uses its {which} factors at every position, since the context of {context} is {side} "
            f"{rope.trained}; a context on the other side of that gives other results"
        ]

    def stored_name(self, name: str) -> str:
        """The name in safetensors files of the tensor that GGUF calls `name`."""
        prefix = self.shape.head if name.startswith("output.") else self.shape.body
        return prefix + ".".join(self.stored_names.get(word, word) for word in name.split("."))

    # ---- For writing a folder as a GGUF file ----

    def gguf_metadata(self, vocabulary: int) -> dict[str, Setting]:
        """All but the tokenizer's."""
        if (rope := self.shape.rope) and (rope.kind not in self.gguf_scalings or not rope.fits_gguf):
            raise self.unwritable(f"this {rope.kind} scaling of RoPE")
        if self.shape.windows and list(map(bool, self.shape.windows)) != self.gguf_sliding():
            raise self.unwritable("a sliding window in these layers")
        settings = self.shape.gguf_settings(vocabulary) | self.gguf_settings()
        named = {f"{self.gguf_name}.{key}": value for key, value in settings.items()}
        return {"general.architecture": self.gguf_name, **named}

    def gguf_settings(self) -> dict[str, Setting]:
        """Those that its shape does not have. It refuses what llama.cpp would not take from the file."""
        return {}

    def gguf_sliding(self) -> list[bool]:
        """The layers that a GGUF's window is for."""
        return []

    def gguf_notes(self) -> list[str]:
        window = min(self.shape.windows, default=0)
        ignored = f"llama.cpp ignores a window in every layer, so its results differ after {window} positions"
        return [ignored] if 0 < window < self.context else []

    def gguf_vectors(self) -> "dict[str, array[float]]":
        """The settings that GGUF keeps as tensors."""
        tables = self.shape.rope.tables if self.shape.rope else {}
        return {name: array("f", table) for name, table in tables.items() if table}

    def gguf_row_order(self, name: str) -> Sequence[int]:
        """GGUF's order for each group of that many rows of a matrix."""
        return (0,)

    def unwritable(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.shape.model}: a {self.gguf_name} GGUF cannot hold {what}; "
            "run the folder itself with --quant"
        )

    def require_usual_heads(self) -> None:
        if self.shape.heads * self.shape.head_size != self.shape.width:
            raise self.unwritable("a head_dim other than hidden_size over the heads")
