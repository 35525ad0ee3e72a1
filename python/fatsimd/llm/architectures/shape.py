"""The settings that every decoder has, from and to both kinds of file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fatsimd._errors import FileError
from fatsimd.llm.files.gguf_writer import Setting
from fatsimd.llm.files.hyperparameters import Settings
from fatsimd.llm.graph.rope import Rope, config_rope, gguf_rope

RMS_EPSILON = "attention.layer_norm_rms_epsilon"
# Keys of a GGUF that llama.cpp does not apply to these models, or that the tensors say again.
_IDLE = "vocab_size", "rope.scaling.finetuned", "tensor_data_layout", "pooling_type", "use_parallel_residual"


@dataclass(frozen=True)
class Shape:
    model: str  # for messages
    layers: int
    context: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope: Rope | None
    tied: bool
    body: str = ""  # what the names of a folder's tensors start with, the head's aside
    head: str = ""
    windows: tuple[int, ...] = ()  # by layer, if any has one; 0: it sees all positions

    def __post_init__(self) -> None:
        rotated = self.rope.width if self.rope else 2
        if self.heads % self.kv_heads or rotated % 2 or not 0 < rotated <= self.head_size:
            raise FileError(
                f"{self.model}: the settings do not agree: {self.heads} heads of size {self.head_size}, "
                f"{self.kv_heads} KV heads, and {rotated} rotated values in a head"
            )

    def with_window(self, window: int, sliding: Sequence[bool] | None = None) -> "Shape":
        """In the layers that are `sliding`, or in all."""
        windows = tuple(window if slides else 0 for slides in sliding or [True] * self.layers)
        return replace(self, windows=windows if any(windows) else ())

    def gguf_settings(self, vocabulary: int) -> dict[str, Setting]:
        settings: dict[str, Setting] = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "vocab_size": vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
        }
        if self.rope:
            settings |= {RMS_EPSILON: self.epsilon, **self.rope.gguf_settings()}
        if self.windows:
            settings["attention.sliding_window"] = max(self.windows)
        return settings


def _stretched(context: int, rope: Rope | None) -> int:
    """People switch YaRN on without raising the stated context."""
    return (
        max(context, int(min(rope.trained * rope.factor, 1 << 24)))
        if rope and rope.kind == "yarn"
        else context
    )


def gguf_shape(
    settings: Settings, tensors: Collection[str], *, epsilon: str = RMS_EPSILON, rotary: bool = True
) -> Shape:
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_size, context = (
        settings.head_size("attention.key_length", width // heads),
        settings.count("context_length"),
    )
    settings.one_of("attention.value_length", head_size)
    settings.one_of("attention.causal", True)
    for key in _IDLE:
        settings.get(key)
    rope = gguf_rope(settings, tensors, head_size, context) if rotary else None
    return Shape(
        model=settings.model,
        layers=settings.layers("block_count"),
        context=_stretched(context, rope),
        width=width,
        ffn=settings.count("feed_forward_length"),
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        epsilon=settings.positive(epsilon),
        rope=rope,
        tied="output.weight" not in tensors,
    )


def config_shape(settings: Settings, tensors: Collection[str], *, partial_rotary: bool = False) -> Shape:
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_size, context = (
        settings.head_size("head_dim", width // heads),
        settings.count("max_position_embeddings", 2048),
    )
    for feature in (
        "attention_bias",
        "mlp_bias",
        "rope_interleaved",
        "use_bidirectional_attention",
        "per_layer_config",
    ):
        settings.one_of(feature, False)
    settings.one_of("is_causal", True)
    rope = config_rope(settings, head_size, context, partial=partial_rotary)
    return Shape(
        model=settings.model,
        layers=settings.layers("num_hidden_layers"),
        context=_stretched(context, rope),
        width=width,
        ffn=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_size=head_size,
        epsilon=settings.positive("rms_norm_eps", 1e-6),
        rope=rope,
        tied=settings.one_of("tie_word_embeddings", False, True),
        body=prefix_of("embed_tokens.weight", tensors, "model."),
        head=prefix_of("lm_head.weight", tensors, ""),
    )


def prefix_of(name: str, tensors: Collection[str], usual: str) -> str:
    """Which class of transformers saved the model decides what stands before a tensor's name."""
    return next((stored.removesuffix(name) for stored in tensors if stored.endswith(name)), usual)


def sliding_layers(settings: Settings, layers: int) -> list[bool]:
    """Empty for a config.json that is older than layer_types."""
    kinds = settings.by_layer("layer_types", layers, "full_attention", "sliding_attention")
    return [kind == "sliding_attention" for kind in kinds]


def all_but_every(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layers)]
