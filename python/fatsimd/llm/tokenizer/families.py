"""How each family of byte-level BPE models cuts text into words. GGUF stores only the family's name."""

from typing import NamedTuple


class Family(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn; each match, and what lies between matches, is a word
    whole_words: bool = False  # a word that is a token is taken without merging
    add_bos: bool = False  # where the file does not say


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(digits: str, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo": Family((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone": Family((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": Family((_gpt4(r"\p{N}{1,3}"),), whole_words=True, add_bos=True),
    "dbrx smaug-bpe": Family((_gpt4(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen stablelm2": Family((_gpt4(r"\p{N}"),)),
    "qwen35": Family((_gpt4(r"\p{N}", r"\p{L}\p{M}"),)),
    "tekken pixtral": Family((_cased(r"\p{N}", ""),), whole_words=True, add_bos=True),
    "gpt-4o llama4": Family((_cased(r"\p{N}{1,3}", _SUFFIX + "?"),)),
    "falcon": Family((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": Family(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
    ),
}
FAMILIES = {name: family for names, family in _BY_NAMES.items() for name in names.split()}
