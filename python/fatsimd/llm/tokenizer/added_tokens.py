"""Added tokens, which are matched literally in a text before the subword model sees the rest."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class AddedToken(NamedTuple):
    id: int
    control: bool  # only a chat template can write it; plain text never becomes a control token
    lstrip: bool = False  # absorbs the white space before it
    rstrip: bool = False  # absorbs the white space after it
    single_word: bool = False  # is not matched inside a word


class TokenMatcher:
    """Gemma has thousands of added tokens, too many to try one by one. So a regular expression finds the
    first two characters of any token, and a dictionary look-up for each token length does the rest."""

    def __init__(self, tokens: Mapping[str, AddedToken]) -> None:
        self.absorbs_space = any(token.lstrip or token.rstrip for token in tokens.values())
        self._tokens = tokens
        self._lengths = sorted({len(text) for text in tokens}, reverse=True)
        starts = sorted({re.escape(text[:2]) for text in tokens})
        self._start = re.compile("|".join(starts) if starts else "(?!)")  # (?!) never matches

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of the tokens, and the texts between them. The leftmost match wins, then the longest."""
        done, strip_left = 0, False
        for start, stop, token in self._matches(text):
            before = text[done:start].lstrip() if strip_left else text[done:start]
            if token.lstrip:
                before = before.rstrip()
            if before:
                yield before
            yield token.id
            done, strip_left = stop, token.rstrip
        rest = text[done:].lstrip() if strip_left else text[done:]
        if rest:
            yield rest

    def _matches(self, text: str) -> Iterator[tuple[int, int, AddedToken]]:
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
