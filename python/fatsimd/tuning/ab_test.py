"""The A/B test: is a candidate faster than a baseline?

The two run interleaved, and their samples are paired, so that whatever else the machine does affects both
alike. The speedup is the geometric mean of the pairs' ratios, with a confidence interval.
"""

import random
from collections.abc import Callable, Hashable
from typing import NamedTuple

from fatsimd.core.statistics import Interval, ratio_interval

MIN_SPEEDUP = 1.01  # less is not worth a change


class Criteria(NamedTuple):
    """The candidate wins if the whole interval lies above `min_speedup`, and it took less time in total.

    The interval is first looked at after `min_pairs`, and the test stops as soon as it lies wholly below.
    """

    min_pairs: int
    max_pairs: int
    min_speedup: float = MIN_SPEEDUP
    confidence: float = 0.99
    # Whether a win stops it too. If not, a win rests on a single look, and so has the stated confidence.
    may_win_early: bool = False
    doubling: bool = False  # looks come whenever the number of pairs has doubled, not after every pair
    warm_up_pairs: int = 0  # that come first, and are discarded


class Result(NamedTuple):
    speedup: Interval  # the baseline's time over the candidate's
    candidate_wins: bool
    pairs: int


class ABTest:
    """Either `run` takes the samples, or live work supplies them through `assign` and `record`.

    While one thread supplies samples, another may call `decide` or `finish`.
    """

    def __init__(self, criteria: Criteria) -> None:
        self._criteria = criteria
        self._pairs: list[tuple[float, float]] = []  # the baseline's seconds, and the candidate's
        self._unpaired: dict[Hashable, tuple[bool, float]] = {}  # by kind: whether of the candidate; seconds
        self._next_look = criteria.min_pairs
        self._random = random.Random(0)

    @property
    def pairs(self) -> int:
        return max(len(self._pairs) - self._criteria.warm_up_pairs, 0)

    @property
    def is_due(self) -> bool:
        """Whether enough pairs have come for the next look."""
        return self.pairs >= self._next_look

    def run(
        self,
        baseline: Callable[[], float],
        candidate: Callable[[], float],
        is_out_of_time: Callable[[], bool] = lambda: False,
    ) -> Result | None:
        """Each function takes a sample and returns its seconds. None if time ran out before the first look.

        The order is AB, BA, AB: neither always inherits the other's caches, and a steady drift cancels.
        """
        while True:
            for is_candidate in (True, False) if len(self._pairs) % 2 else (False, True):
                self.record(is_candidate, candidate() if is_candidate else baseline())
            if result := self.decide():
                return result
            if is_out_of_time():
                return self.finish()

    def assign(self, kind: Hashable) -> bool:
        """Whether the candidate is to do the next piece of live work of this kind.

        The order within a pair is random, so that it cannot fall into step with a pattern in the work.
        """
        if first := self._unpaired.get(kind):
            return not first[0]
        return self._random.random() < 0.5

    def record(self, is_candidate: bool, seconds: float, kind: Hashable = None) -> None:
        """Only samples of equal `kind` are paired, so work of one kind must cost about the same."""
        seconds = max(seconds, 1e-9)  # a coarse clock can read 0
        if first := self._unpaired.pop(kind, None):
            self._pairs.append((first[1], seconds) if is_candidate else (seconds, first[1]))
        else:
            self._unpaired[kind] = is_candidate, seconds

    def decide(self) -> Result | None:
        """Takes the next look, if it is due. None means that the test goes on."""
        if not self.is_due:
            return None
        criteria, result = self._criteria, self._result(self._next_look)
        has_lost = result.speedup.high <= criteria.min_speedup
        if (
            has_lost
            or (result.candidate_wins and criteria.may_win_early)
            or result.pairs >= criteria.max_pairs
        ):
            return result
        self._next_look = min(2 * result.pairs if criteria.doubling else result.pairs + 1, criteria.max_pairs)
        return None

    def finish(self) -> Result | None:
        """Ends the test with the pairs that it has. None if they are fewer than `min_pairs`."""
        pairs = min(self.pairs, self._next_look)
        return self._result(pairs) if pairs >= self._criteria.min_pairs else None

    def _result(self, pairs: int) -> Result:
        first = self._criteria.warm_up_pairs
        baseline, candidate = zip(*self._pairs[first : first + pairs], strict=True)
        speedup = ratio_interval(baseline, candidate, self._criteria.confidence)
        # Every pair counts alike in the interval, so a loss on a few long samples could hide in it.
        wins = speedup.low > self._criteria.min_speedup and sum(candidate) < sum(baseline)
        return Result(speedup, wins, pairs)
