"""Speculation by prompt look-up: guesses that the text goes on as it did after its last words before."""

_KEY = 3  # tokens
_LONGEST_DRAFT = 7  # beyond 8 rows, a row costs no less


class Drafts:
    """Follows one list of ids as it grows."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        self._after: dict[tuple[int, ...], int] = {}  # where the latest occurrence of some tokens ends
        self._indexed = _KEY
        self._source = self._matched = 0  # where the text that is being repeated goes on, and for how long
        self._length = 0

    def guess(self, most: int) -> list[int]:
        """The longer a repetition has held, the further it is trusted: a wrong guess costs a little time."""
        ids, end = self._ids, len(self._ids)
        added = end - self._length
        if self._matched and ids[self._source : self._source + added] == ids[self._length :]:
            self._source, self._matched = self._source + added, self._matched + added
        else:
            self._search()
        self._length = end
        count = min(self._matched - _KEY, _LONGEST_DRAFT, most)
        return ids[self._source : self._source + count] if count > 0 else []

    def _search(self) -> None:
        ids, end = self._ids, len(self._ids)
        for at in range(self._indexed, end):
            self._after[tuple(ids[at - _KEY : at])] = at
        self._indexed = max(self._indexed, end)
        self._source, self._matched = self._after.get(tuple(ids[-_KEY:]), 0), 0
        longest = min(self._source, _KEY + _LONGEST_DRAFT)
        while self._matched < longest and ids[self._source - self._matched - 1] == ids[-self._matched - 1]:
            self._matched += 1
