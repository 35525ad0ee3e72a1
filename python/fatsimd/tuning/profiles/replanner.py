"""Replaces the plan of work that is running, when another proves faster on that very work.

All plans give the same bits, so any of them may run any batch or block, and a test wastes nothing. The
work's thread only picks a plan and notes a time. Building and judging happen on another thread.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from fatsimd.core.events import emit
from fatsimd.core.events.event import Kind
from fatsimd.core.statistics import Interval, ratio_interval
from fatsimd.tuning.ab_timer import LEAST_GAIN
from fatsimd.tuning.profiles.drift import drift
from fatsimd.tuning.profiles.profile import Profile

Plan = TypeVar("Plan")

_CONFIDENCE = 0.99
_FIRST_LOOK = 8  # pairs
_DECISIONS_KEPT = 16
_MOST_PATIENCE = 16  # times `Rules.watch_seconds`


class Candidate(NamedTuple):
    name: str
    build: Callable[[Any], Any]  # a change of the plan in force, or None if it would be no change
    concerns: Callable[[Any], bool] = lambda kind: True  # whether it changes work of that kind


@dataclass(frozen=True)
class Rules:
    window_seconds: float = 10  # between looks at the profile
    window_calls: int = 200  # the fewest that say what the work is
    drift: float = 0.3
    pairs: int = 128  # in a test
    test_seconds: float = 120  # after which a test ends with the pairs that it has
    watch_seconds: float = 30  # until a promoted plan meets its predecessor again; it doubles each time


@dataclass
class _Test(Generic[Plan]):
    candidate: Candidate
    challenger: Plan
    deadline: float
    is_watch: bool
    # The incumbent's seconds and the challenger's. The first pair only warms the challenger's memory.
    pairs: list[tuple[float, float]] = field(default_factory=list)
    halves: dict[Hashable, tuple[bool, float]] = field(default_factory=dict)  # by kind: who ran, how long
    look: int = _FIRST_LOOK


def _on_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="fatsimd-replanner", daemon=True).start()


class Replanner(Generic[Plan]):
    """One thread calls `begin` and `end` around each batch or block. Any may read `plan` and `receipt`."""

    def __init__(
        self,
        plan: Plan,
        profile: Callable[[], Profile],
        propose: Callable[[Profile], Iterable[Candidate]],
        *,
        distance: Callable[[Profile, Profile], float] = drift,
        rules: Rules | None = None,
        timer: Callable[[], float] = time.perf_counter,
        background: Callable[[Callable[[], None]], None] = _on_a_thread,
    ) -> None:
        """`profile` gives all work so far; `propose` gets that of a window which has drifted."""
        self.plan = plan
        self._profile, self._propose, self._distance = profile, propose, distance
        self._rules, self._timer, self._background = rules or Rules(), timer, background
        self._candidates: deque[Candidate] = deque()
        self._test: _Test[Plan] | None = None
        self._turn: tuple[_Test[Plan], Hashable, bool, float] | None = None
        self._coin, self._is_thinking = random.Random(0), False
        self._seen = profile()  # up to the present window
        self._planned_for: Profile | None = None
        self._next_look = timer() + self._rules.window_seconds
        self._replaced: tuple[Candidate, Plan] | None = None  # the latest promotion, and the plan before
        self._next_watch, self._patience = 0.0, 1
        self._decisions: tuple[dict[str, Any], ...] = ()
        self._swaps = 0

    def begin(self, kind: Hashable) -> Plan:
        """The plan to run now. Only work of equal `kind` is compared, so it must cost about the same."""
        if not (test := self._test) or not test.candidate.concerns(kind):
            self._turn = None
            return self.plan
        half = test.halves.get(kind)
        # By chance, so that neither side always comes first, nor falls in with a rhythm of the work.
        challenges = not half[0] if half else self._coin.random() < 0.5
        self._turn = test, kind, challenges, self._timer()
        return test.challenger if challenges else self.plan

    def end(self) -> None:
        """Left out if the work failed."""
        now = self._timer()
        if self._turn:
            test, kind, challenged, start = self._turn
            seconds = max(now - start, 1e-9)
            if half := test.halves.pop(kind, None):
                test.pairs.append((half[1], seconds) if challenged else (seconds, half[1]))
            else:
                test.halves[kind] = challenged, seconds
        if running := self._test:
            is_due = len(running.pairs) > running.look or now > running.deadline
        else:
            is_due = now >= self._next_look or bool(self._candidates)
        if is_due and not self._is_thinking:
            self._is_thinking = True
            try:
                self._background(self._think)
            except RuntimeError:  # no thread can start now
                self._is_thinking = False

    def abandon(self, error: Exception) -> None:
        """Ends the test, because the challenger cannot run. The work goes on with `plan`."""
        if (test := self._test) and test.is_watch:
            self._watch_later()
        self._test = None
        self._decide("tuning_rejected", f"re-planning failed: {error!r:.200}", reason="failed")

    def receipt(self) -> dict[str, Any]:
        testing = test.candidate.name if (test := self._test) else None
        return {"swaps": self._swaps, "testing": testing, "decisions": list(self._decisions)}

    def _think(self) -> None:
        try:
            if test := self._test:
                self._judge(test)
            else:
                self._look()
        except Exception as error:  # such as no memory for a second plan
            self.abandon(error)
        finally:
            self._is_thinking = False

    def _look(self) -> None:
        now = self._timer()
        deadline = now + self._rules.test_seconds
        if now >= self._next_look:
            self._next_look = now + self._rules.window_seconds
            if self._replaced and now >= self._next_watch:
                self._test = _Test(*self._replaced, deadline, is_watch=True)
                return
            if not self._candidates:  # one round at a time, or a restless load would never get to the last
                self._follow_drift()
        while self._candidates and not self._test:
            candidate = self._candidates.popleft()
            if (challenger := candidate.build(self.plan)) is not None:
                self._test = _Test(candidate, challenger, deadline, is_watch=False)

    def _follow_drift(self) -> None:
        total = self._profile()
        window = total.since(self._seen)
        if window.calls < self._rules.window_calls:
            return
        self._seen = total
        moved = self._distance(self._planned_for, window) if self._planned_for else 1.0
        if moved >= self._rules.drift:
            self._planned_for = window
            candidates = list(self._propose(window))
            message = f"the work has drifted by {moved:.2f}; {len(candidates)} candidates"
            self._decide("tuning_started", message, drift=round(moved, 4))
            self._candidates += candidates

    def _judge(self, test: _Test[Plan]) -> None:
        """Only the incumbent can win early, so a swap always rests on a single look at the pairs."""
        if is_late := self._timer() > test.deadline:
            test.look = min(len(test.pairs) - 1, test.look)
        if test.look < _FIRST_LOOK:
            self._give_up(test)
            return
        if len(test.pairs) <= test.look:
            return
        incumbent, challenger = zip(*test.pairs[1 : test.look + 1], strict=True)
        gain = ratio_interval(incumbent, challenger, _CONFIDENCE)
        if gain.high > LEAST_GAIN and test.look < self._rules.pairs and not is_late:
            test.look = min(2 * test.look, self._rules.pairs)
            return
        # Each pair counts alike in the interval, so a loss on a few long batches could hide in it.
        wins = gain.low > LEAST_GAIN and sum(challenger) < sum(incumbent)
        if test.is_watch:
            self._end_watch(test, gain, wins)
        else:
            self._end_trial(test, gain, wins)
        self._test = None

    def _give_up(self, test: _Test[Plan]) -> None:
        self._test, name = None, test.candidate.name
        if test.is_watch:
            self._watch_later()
        else:
            self._decide(
                "tuning_rejected", f"{name}: too little such work came", candidate=name, reason="budget"
            )

    def _watch_later(self) -> None:
        self._next_watch = self._timer() + self._patience * self._rules.watch_seconds
        self._patience = min(2 * self._patience, _MOST_PATIENCE)

    def _end_trial(self, test: _Test[Plan], gain: Interval, wins: bool) -> None:
        message, facts = f"{test.candidate.name}: {gain.estimate:.3f} times as fast", _facts(test, gain)
        if not wins:
            self._decide("tuning_rejected", f"{message}, which is no clear gain", reason="no_gain", **facts)
            return
        self._replaced, self._patience = (test.candidate, self.plan), 1
        self._watch_later()
        self._swap(test.challenger)
        self._decide("tuning_promoted", message, **facts)

    def _end_watch(self, test: _Test[Plan], gain: Interval, wins: bool) -> None:
        self._watch_later()
        if wins:
            self._replaced = None
            self._swap(test.challenger)
            message = f"{test.candidate.name}: rolled back, since that is {gain.estimate:.3f} times as fast"
            self._decide("regression", message, **_facts(test, gain))

    def _swap(self, plan: Plan) -> None:
        self.plan = plan
        self._swaps += 1

    def _decide(self, kind: Kind, message: str, **facts: Any) -> None:
        decision = {"kind": kind, "time": time.time(), **facts}
        self._decisions = (*self._decisions, decision)[-_DECISIONS_KEPT:]
        emit(kind, message, **facts)


def _facts(test: _Test[Any], gain: Interval) -> dict[str, Any]:
    numbers = {"gain": gain.estimate, "low": gain.low, "high": gain.high}
    rounded = {name: round(number, 4) for name, number in numbers.items()}
    return {"candidate": test.candidate.name, "pairs": test.look, **rounded}
