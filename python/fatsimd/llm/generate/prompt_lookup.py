"""Speculative decoding by prompt look-up: the draft is what followed the last few tokens earlier on."""

_NGRAM = 3  # tokens that must match
_LONGEST_DRAFT = 7  # with the token before it that is 8 rows, and in a larger batch a row gets no cheaper


class PromptLookup:
    """Follows one list of ids as it grows."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        self._ends: dict[tuple[int, ...], int] = {}  # where the latest occurrence of each n-gram ends
        self._indexed = _NGRAM  # n-grams that end before this are in `_ends`
        # The last `_matched` tokens repeat those before `_source`, as of when there were `_length` ids.
        self._source = self._matched = self._length = 0

    def draft(self, most: int) -> list[int]:
        """The longer the match, the longer the draft, since a rejected token costs a little time."""
        ids, end = self._ids, len(self._ids)
        added = end - self._length
        if self._matched and ids[self._source : self._source + added] == ids[self._length :]:
            self._source, self._matched = self._source + added, self._matched + added
        else:
            self._search()
        self._length = end
        count = min(self._matched - _NGRAM, _LONGEST_DRAFT, most)
        return ids[self._source : self._source + count] if count > 0 else []

    def _search(self) -> None:
        ids, end = self._ids, len(self._ids)
        for at in range(self._indexed, end):
            self._ends[tuple(ids[at - _NGRAM : at])] = at
        self._indexed = max(self._indexed, end)
        self._source, self._matched = self._ends.get(tuple(ids[-_NGRAM:]), 0), 0
        longest = min(self._source, _NGRAM + _LONGEST_DRAFT)
        while self._matched < longest and ids[self._source - self._matched - 1] == ids[-self._matched - 1]:
            self._matched += 1
