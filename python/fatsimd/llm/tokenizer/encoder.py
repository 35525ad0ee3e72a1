"""Text to ids: added tokens are found by spelling, and the `tokenizers` library cuts and merges the rest.

Building the library's tables for a whole vocabulary takes longer than loading a small model. A merge can
only happen where its result is part of a word, so the first few short texts get tables of just the tokens
that occur in them. The ids are the same.
"""

import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress, count
from typing import Any

from fatsimd._errors import FileError
from fatsimd.llm.tokenizer.splitter import Part, Splitter
from fatsimd.llm.tokenizer.vocabulary import Vocabulary

_SMALL_TABLES = 3  # after so many, the process is one that lives long enough to repay the whole table
_SUBSTRINGS_PER_TOKEN = 4  # making more costs about as much as the whole table
_LONG_WORD = 64
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


class Encoder:
    """Safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ordinary = Splitter(
            {text: token for text, token in vocabulary.added.items() if not token.control}
        )
        unknown = vocabulary.options.get("unk_token")
        self._controls = {t.id for text, t in vocabulary.added.items() if t.control and text != unknown}
        self._texts = count()
        self._whole_model: Any = None
        self._building = threading.Lock()

    def encode(self, parts: Iterable[Part]) -> list[int]:
        """Ids pass through, and the texts between them become anything but control tokens."""
        try:
            words = list(self._words(parts))
            distinct = {word for word in words if isinstance(word, str)}
            model = self._model_for(distinct)
            merged = {word: self._merge(model, word) for word in distinct}
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # the library raises nothing more specific
            raise FileError(
                f"{self._vocabulary.name}: the tokenizer is malformed ({error!s:.160}); download it again"
            ) from error
        return [id for word in words for id in (merged[word] if isinstance(word, str) else (word,))]

    def _words(self, parts: Iterable[Part]) -> Iterator[Part]:
        pieces = (
            piece
            for part in parts
            for piece in (self._ordinary.split(part) if isinstance(part, str) else [part])
        )
        for index, piece in enumerate(pieces):
            if isinstance(piece, int):
                yield piece
                continue
            normalizer, pre_tokenizer = self._later_steps if index else self._first_steps
            text = normalizer.normalize_str(piece) if normalizer else piece
            yield from (word for word, _ in pre_tokenizer.pre_tokenize_str(text)) if pre_tokenizer else [text]

    def _merge(self, model: Any, word: str) -> list[int]:
        ids = [token.id for token in model.tokenize(word)]
        if self._controls.isdisjoint(ids):
            return ids
        # Some vocabularies have merges that lead to a control token. Halves cannot spell it.
        half = len(word) // 2
        return self._merge(model, word[:half]) + self._merge(model, word[half:]) if half else []

    @cached_property
    def _first_steps(self) -> tuple[Any, Any]:
        return _steps(self._vocabulary, at_start=True)

    @cached_property
    def _later_steps(self) -> tuple[Any, Any]:
        return _steps(self._vocabulary, at_start=False)

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._vocabulary.tokens), default=0)

    def _model_for(self, words: set[str]) -> Any:
        if self._whole_model is None and next(self._texts) < _SMALL_TABLES:
            # SentencePiece's one word is the whole text, of which only short parts can be tokens.
            reach = max(map(len, words), default=0)
            reach = min(reach, self._longest) if reach > _LONG_WORD else reach
            if sum(len(word) * min(len(word), reach) for word in words) <= _SUBSTRINGS_PER_TOKEN * len(
                self._vocabulary.tokens
            ):
                return self._small_model(words, reach)
        with self._building:
            if self._whole_model is None:
                self._whole_model = _model(self._vocabulary, range(len(self._vocabulary.tokens)))
        return self._whole_model

    def _small_model(self, words: set[str], reach: int) -> Any:
        wanted = {
            word[start:stop]
            for word in words
            for stop in range(len(word) + 1)
            for start in range(max(stop - reach, 0), stop)
        }
        wanted.update(_BYTE_TOKENS, [self._vocabulary.options.get("unk_token", "")])
        found = compress(count(), map(wanted.__contains__, self._vocabulary.tokens))
        return _model(self._vocabulary, list(found))


def _steps(vocabulary: Vocabulary, at_start: bool) -> tuple[Any, Any]:
    """The library's normalizer and pre-tokenizer, for the start of a text or for what follows a token."""
    from tokenizers import Tokenizer

    empty = {"type": "BPE", "vocab": {}, "merges": []}
    spec = json.dumps(
        {"normalizer": vocabulary.normalizer, "pre_tokenizer": vocabulary.pre_tokenizer, "model": empty}
    )
    if not at_start:
        spec = spec.replace('"prepend_scheme": "first"', '"prepend_scheme": "never"')
    pipeline = Tokenizer.from_str(spec)
    return pipeline.normalizer, pipeline.pre_tokenizer


def _model(vocabulary: Vocabulary, ids: Sequence[int]) -> Any:
    from tokenizers.models import BPE

    among = dict(zip(map(vocabulary.tokens.__getitem__, ids), ids, strict=True))
    among.pop("", None)
    return BPE(among, vocabulary.merges(among), **vocabulary.options)
