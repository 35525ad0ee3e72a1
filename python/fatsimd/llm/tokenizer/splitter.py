"""Finds added tokens in a text by their spelling. Gemma has thousands, so not by trying each."""

import re
from collections.abc import Iterator, Mapping

from fatsimd.llm.tokenizer.vocabulary import AddedToken

Part = str | int  # plain text, or a token's id


class Splitter:
    def __init__(self, tokens: Mapping[str, AddedToken]) -> None:
        self._tokens = tokens
        self._lengths = sorted({len(text) for text in tokens}, reverse=True)
        self._start = re.compile("|".join(map(re.escape, sorted({text[:2] for text in tokens}))) or "(?!)")

    def split(self, text: str) -> Iterator[Part]:
        """Cuts the text at the tokens: leftmost first, then longest."""
        done, strips = 0, False
        for start, stop, token in self._found(text):
            piece = text[done:start].lstrip() if strips else text[done:start]
            if piece := piece.rstrip() if token.lstrip else piece:
                yield piece
            yield token.id
            done, strips = stop, token.rstrip
        if piece := text[done:].lstrip() if strips else text[done:]:
            yield piece

    def _found(self, text: str) -> Iterator[tuple[int, int, AddedToken]]:
        at = 0
        while match := self._start.search(text, at):
            start, at = match.start(), match.start() + 1
            for length in self._lengths:
                stop = min(start + length, len(text))
                token = self._tokens.get(text[start:stop])
                if token and not (token.single_word and _touches_word(text, start, stop)):
                    yield start, stop, token
                    at = stop
                    break


def _touches_word(text: str, start: int, stop: int) -> bool:
    return bool(re.search(r"\w", text[max(start - 1, 0) : start] + text[stop : stop + 1]))
