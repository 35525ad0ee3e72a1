"""The tokenizer that users hold."""

import codecs
import contextlib
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex

from fatsimd._errors import ArgumentError
from fatsimd.llm.chat.renderer import Chat, check_text
from fatsimd.llm.tokenizer.encoder import Encoder
from fatsimd.llm.tokenizer.vocabulary import SPACE, Vocabulary

if TYPE_CHECKING:
    import datetime

# Byte-level BPE writes each byte as a visible character: itself if it is one, else the next from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}


class Decoder:
    """Turns ids into text one at a time, holding back a character until all its bytes have come."""

    def __init__(self, bytes_of: Callable[[SupportsIndex], bytes]) -> None:
        self._bytes_of = bytes_of
        self._pending = b""

    def push(self, id: SupportsIndex) -> str:
        data = self._pending + self._bytes_of(id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def finish(self) -> str:
        """U+FFFD if the ids ended inside a character, else nothing."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")


class Tokenizer:
    """Text to ids and back. Safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.size: int = len(vocabulary.tokens)
        self.bos: int | None = vocabulary.bos
        self.add_bos: bool = vocabulary.add_bos  # whether the model expects BOS before a plain prompt
        self.stop_ids: frozenset[int] = vocabulary.stop_ids
        self.control_ids: frozenset[int] = frozenset(t.id for t in vocabulary.added.values() if t.control)
        self.template: str | None = vocabulary.template
        self._vocabulary = vocabulary
        self._encoder = Encoder(vocabulary)
        self._bytes: dict[int, bytes] = {}

    def tokenize(self, text: str) -> list[int]:
        """The ids of plain text: no BOS is added, and the spelling of a control token stays text."""
        return self._encoder.encode([check_text(text, "the text")])

    def prompt_ids(self, text: str) -> list[int]:
        """The ids of a plain prompt: `tokenize`, after BOS if the model expects one."""
        ids = self.tokenize(text)
        return [self.bos, *ids] if self.add_bos and self.bos is not None else ids

    def detokenize(self, ids: Iterable[SupportsIndex]) -> str:
        """The inverse of `tokenize`. Control tokens are spelled out; invalid UTF-8 becomes U+FFFD."""
        if not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) == 0:
            raise ArgumentError(f"the ids are of type {type(ids).__name__}; give a list of integers")
        text = b"".join(map(self.bytes_of, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._vocabulary.space_prefix else text

    def decoder(self) -> Decoder:
        """For ids that continue a prompt: unlike `detokenize`, it keeps SentencePiece's leading space."""
        return Decoder(self.bytes_of)

    def bytes_of(self, id: SupportsIndex) -> bytes:
        """What one token adds to the text, which may be part of a character."""
        try:
            index = operator.index(id)
        except TypeError:
            raise ArgumentError(
                f"the token id {id!r:.40} is not an integer; give a list of integers"
            ) from None
        data = self._bytes.get(index)
        if data is None:
            if not 0 <= index < self.size:
                raise ArgumentError(
                    f"the token id {index} is outside the vocabulary of {self._vocabulary.name}; "
                    f"ids go from 0 to {self.size - 1}"
                )
            data = self._bytes[index] = _token_bytes(self._vocabulary, index)
        return data

    def chat_ids(
        self,
        messages: Sequence[Mapping[str, Any]],
        date: "datetime.date | str | None" = None,
        **variables: Any,
    ) -> list[int]:
        """The prompt for the assistant's next turn. `variables`, such as `tools`, go to the template too.

        Only the template can write a control token: its spelling in a message stays text.
        `date` is the day for a template that writes one, by default today.
        """
        ids = self._encoder.encode(self._chat.parts(messages, date, variables))
        while ids[:2] == [self.bos, self.bos]:
            del ids[0]
        if self.add_bos and self.bos is not None and ids[:1] != [self.bos]:
            ids.insert(0, self.bos)
        return ids

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._vocabulary)


def _token_bytes(vocabulary: Vocabulary, id: int) -> bytes:
    token = vocabulary.tokens[id]
    if not vocabulary.byte_level:
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        token = token.replace(SPACE, " ")
    elif token not in vocabulary.added:
        with contextlib.suppress(UnicodeEncodeError):  # outside the alphabet, it stands for itself
            return token.translate(_TO_LATIN1).encode("latin-1")
    return token.encode(errors="replace")
