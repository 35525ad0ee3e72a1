"""What defines a tokenizer, in one form for GGUF files and Hugging Face folders."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes a space

# Chat models end a turn with these, though their files often declare only the end of a document.
END_SPELLINGS = frozenset(
    {
        "</s>",
        "<eos>",
        "<end_of_turn>",
        "<turn|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|im_end|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|EOT|>",
        "<|END_OF_TURN_TOKEN|>",
    }
)


class AddedToken(NamedTuple):
    """A token that is found by its spelling, before merging. Plain text never yields a control token."""

    id: int
    control: bool
    lstrip: bool = False  # swallows the white space before it
    rstrip: bool = False
    single_word: bool = False


@dataclass(frozen=True, repr=False, eq=False)
class Vocabulary:
    name: str  # of the model, for messages
    tokens: Sequence[str]  # by id; "" where an id is unused
    added: Mapping[str, AddedToken]
    byte_level: bool  # GPT-2's alphabet of bytes; otherwise SentencePiece's spaces and <0xNN> tokens
    space_prefix: bool  # encoding puts a space before the text
    normalizer: Any  # these two as tokenizer.json writes them
    pre_tokenizer: Any
    options: Mapping[str, Any]  # for tokenizers.models.BPE
    merges: Callable[[Mapping[str, int]], list[tuple[str, str]]]  # those among the given tokens, best first
    bos: int | None
    add_bos: bool
    stop_ids: frozenset[int]
    template: str | None
    tool_template: str | None  # takes its place when there are tools
    template_tokens: Mapping[str, str]  # bos_token, eos_token and the like


def end_ids(added: Mapping[str, AddedToken]) -> set[int]:
    """The ids of the well-known tokens that end generation."""
    spellings = END_SPELLINGS & added.keys()
    if "<|return|>" in spellings:  # in the Harmony format, <|end|> only closes a channel
        spellings -= {"<|end|>"}
    return {added[spelling].id for spelling in spellings if added[spelling].control}


def splits(among: Mapping[str, int]) -> list[tuple[str, str]]:
    """Every way to cut one of the tokens into two others."""
    return [
        (token[:cut], token[cut:])
        for token in among
        for cut in range(1, len(token))
        if token[:cut] in among and token[cut:] in among
    ]


def listed_merges(merges: Sequence[Any], among: Mapping[str, int]) -> list[tuple[str, str]]:
    """Those of a file's merges, each "left right" or [left, right], that stay among the given tokens."""
    are_joined = bool(merges) and isinstance(merges[0], str)
    pairs: Iterable[Any]
    if 8 * len(among) >= len(merges):
        pairs = (merge.partition(" ")[::2] for merge in merges) if are_joined else map(tuple, merges)
        return [pair for pair in pairs if pair[0] in among and pair[1] in among and "".join(pair) in among]
    # For a few tokens it is faster to make their candidates and let `filter` do the long scan.
    wanted: dict[Any, tuple[str, str]] = {
        " ".join(pair) if are_joined else pair: pair for pair in splits(among)
    }
    return [wanted[key] for key in filter(wanted.__contains__, merges if are_joined else map(tuple, merges))]
