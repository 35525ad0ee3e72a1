"""The prefix cache: which tokens each sequence of a KV cache holds, and which sequence to give up next.

The keys and values of a position depend only on the tokens up to it, bit for bit, so any common prefix may
be reused, to the token. Sequences that are done stay until their memory or their number is needed.
"""

from bisect import bisect_left

from fatsimd import _native
from fatsimd._errors import OutOfMemoryError

_SMALL_LOSS = 16  # tokens


def common_length(a: list[int], b: list[int]) -> int:
    ends = range(1, min(len(a), len(b)) + 1)
    if not ends or a[0] != b[0]:
        return 0
    return bisect_left(ends, True, key=lambda end: a[:end] != b[:end])


class Prefixes:
    def __init__(self, cache: _native.Cache, sequences: int) -> None:
        self.held: list[list[int]] = [[] for _ in range(sequences)]  # only ever tokens that have been run
        self._cache = cache
        self._idle = list(range(sequences))  # empty ones first, then by their last use

    def longest(self, ids: list[int]) -> tuple[int, int]:
        """How many of the ids some sequence begins with, and which that is."""
        lengths = [common_length(held, ids) for held in self.held]
        return max(lengths), lengths.index(max(lengths))

    def claim(self, source: int, length: int) -> int:
        """An idle sequence, which now holds the first `length` tokens of `source`."""
        is_continued = source in self._idle and len(self.held[source]) - length < min(length, _SMALL_LOSS)
        sequence = source if is_continued else self._idle[0]
        if sequence != source:
            self.held[sequence] = []
            self._cache.fork(source, sequence)
            self.held[sequence] = self.held[source][:length]
        self.cut(sequence, length)
        self._idle.remove(sequence)
        return sequence

    def release(self, sequence: int) -> None:
        """It may have been extended for a batch that was never finished."""
        self.cut(sequence, len(self.held[sequence]))
        self._idle.insert(len(self._idle) if self.held[sequence] else 0, sequence)

    def release_all(self) -> None:
        for sequence in set(range(len(self.held))) - set(self._idle):
            self.release(sequence)

    def cut(self, sequence: int, length: int) -> None:
        del self.held[sequence][length:]
        self._cache.resize(sequence, length)

    def make_room(self, sequence: int, tokens: int) -> None:
        """For that many more. Raises OutOfMemoryError if emptying every idle sequence does not do."""
        while True:
            try:
                return self._cache.resize(sequence, len(self.held[sequence]) + tokens)
            except OutOfMemoryError:
                oldest = next((idle for idle in self._idle if self.held[idle]), None)
                if oldest is None:
                    raise
                self.cut(oldest, 0)
