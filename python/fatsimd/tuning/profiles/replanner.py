"""Replaces the plan of running work with another, if an A/B test on that very work shows it to be faster.

All plans give the same bits, so any of them may run any batch or block, and a test wastes no work. The
work's thread only picks a plan and records a time. Plans are built, and tests decided, on another thread.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from fatsimd.core.events import emit
from fatsimd.core.events.event import Kind
from fatsimd.tuning.ab_test import ABTest, Criteria, Result
from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.profiles.tables import Rate

PlanT = TypeVar("PlanT")  # what a front end runs: a model's plan set, or an instance of an audio executable

_MIN_PAIRS = 8
_DECISIONS_KEPT = 16
_MAX_BACKOFF = 16  # times `ReplannerConfig.retest_seconds`


class Candidate(NamedTuple):
    name: str
    build: Callable[[Any], Any]  # makes it from the current plan; returns None if it would be the same
    affects: Callable[[Any], bool] = lambda kind: True  # whether it changes work of that kind


@dataclass(frozen=True)
class ReplannerConfig:
    window_seconds: float = 10  # between looks at the profile
    window_calls: int = 200  # the fewest that can show what the work is like
    drift: float = 0.3  # from the work that was last planned for, at which candidates are proposed
    pairs: int = 128  # at most, in a test
    test_seconds: float = 120  # after which a test ends with the pairs that it has
    retest_seconds: float = 30  # until a promoted plan is tested against the one before; doubles each time


@dataclass(frozen=True)
class _Experiment(Generic[PlanT]):
    """An A/B test of `plan` against the current one."""

    candidate: Candidate
    plan: PlanT
    test: ABTest
    deadline: float
    is_retest: bool  # then `plan` is the one that the candidate replaced


def drift(one: Profile, other: Profile) -> float:
    """From 0 for the same kind of work to 1. The amount of work and the machine's speed do not matter."""
    moved = [{name for name, rate in each.parameters.items() if rate.held} for each in (one, other)]
    if moved[0] != moved[1]:
        return 1.0
    return max(shape_drift(one, other), _rate_drift(one.conditions, other.conditions))


def shape_drift(one: Profile, other: Profile) -> float:
    """The total variation distance between the two distributions of time over sizes, on the worst axis.

    Sizes are compared as powers of two: a batch of 7 counts as the same work as one of 8.
    """
    if not one.seconds or not other.seconds or one.axes != other.axes:
        return float(bool(one.seconds or other.seconds))
    differences: list[dict[int, float]] = [{} for _ in one.axes]
    for profile, sign in (one, 1), (other, -1):
        total = 1e9 * profile.seconds
        for sizes, cost in profile.shapes.items():
            for shares, size in zip(differences, sizes, strict=True):
                power = (size - 1).bit_length()
                shares[power] = shares.get(power, 0) + sign * cost.nanoseconds / total
    return max(sum(map(abs, shares.values())) / 2 for shares in differences)


def _rate_drift(one: Mapping[str, Rate], other: Mapping[str, Rate]) -> float:
    """The largest change of a rate, less an upper bound on two standard errors of that change."""
    pairs = [(one[name], other[name]) for name in one.keys() & other.keys()]
    changes = (
        abs(a.held / a.tested - b.held / b.tested) - math.sqrt(1 / a.tested + 1 / b.tested)
        for a, b in pairs
        if a.tested and b.tested
    )
    return max([0.0, *changes])


def _on_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="fatsimd-replanner", daemon=True).start()


class Replanner(Generic[PlanT]):
    """One thread calls `begin` and `end` around each batch or block. Any may read `plan` and `receipt`."""

    def __init__(
        self,
        plan: PlanT,
        profile: Callable[[], Profile],
        propose: Callable[[Profile], Iterable[Candidate]],
        *,
        distance: Callable[[Profile, Profile], float] = drift,
        config: ReplannerConfig | None = None,
        timer: Callable[[], float] = time.perf_counter,
        background: Callable[[Callable[[], None]], None] = _on_a_thread,
    ) -> None:
        """`profile` returns all work so far. `propose` gets the latest window's, if that has drifted."""
        self.plan = plan
        self._profile, self._propose, self._distance = profile, propose, distance
        self._config, self._timer, self._background = config or ReplannerConfig(), timer, background
        self._candidates: deque[Candidate] = deque()
        self._experiment: _Experiment[PlanT] | None = None
        # Between `begin` and `end`: the test, the work's kind, whether the candidate runs it, and its start.
        self._sample: tuple[ABTest, Hashable, bool, float] | None = None
        self._is_busy = False  # whether `_advance` is queued or running
        self._before_window = profile()
        self._planned_for: Profile | None = None
        self._window_end = timer() + self._config.window_seconds
        self._replaced: tuple[Candidate, PlanT] | None = None  # the latest promotion, and the plan before it
        self._next_retest, self._backoff = 0.0, 1
        self._decisions: tuple[dict[str, Any], ...] = ()
        self._swaps = 0

    def begin(self, kind: Hashable) -> PlanT:
        """The plan to run now. Only work of equal `kind` is compared, so it must cost about the same."""
        if not (experiment := self._experiment) or not experiment.candidate.affects(kind):
            self._sample = None
            return self.plan
        is_candidate = experiment.test.assign(kind)
        self._sample = experiment.test, kind, is_candidate, self._timer()
        return experiment.plan if is_candidate else self.plan

    def end(self) -> None:
        """Not to be called if the work failed."""
        now = self._timer()
        if self._sample:
            test, kind, is_candidate, start = self._sample
            test.record(is_candidate, now - start, kind)
        if experiment := self._experiment:
            is_due = experiment.test.is_due or now > experiment.deadline
        else:
            is_due = now >= self._window_end or bool(self._candidates)
        if is_due and not self._is_busy:
            self._is_busy = True
            try:
                self._background(self._advance)
            except RuntimeError:  # no thread can start now
                self._is_busy = False

    def abandon(self, error: Exception) -> None:
        """Ends the test, because the plan under test cannot run. The work goes on with `plan`."""
        if (experiment := self._experiment) and experiment.is_retest:
            self._schedule_retest()
        self._experiment = None
        self._report("tuning_rejected", f"re-planning failed: {error!r:.200}", reason="failed")

    def receipt(self) -> dict[str, Any]:
        testing = experiment.candidate.name if (experiment := self._experiment) else None
        return {"swaps": self._swaps, "testing": testing, "decisions": list(self._decisions)}

    def _advance(self) -> None:
        """All that is done in the background."""
        try:
            if not (experiment := self._experiment):
                self._start_experiment()
                return
            is_late = self._timer() > experiment.deadline
            result = experiment.test.finish() if is_late else experiment.test.decide()
            if result or is_late:
                self._conclude(experiment, result)
                self._experiment = None
        except Exception as error:  # such as no memory for a second plan
            self.abandon(error)
        finally:
            self._is_busy = False

    def _start_experiment(self) -> None:
        """A retest if one is due, or else a test of the next candidate, if there is any."""
        now, config = self._timer(), self._config
        # The first pair takes the page faults of the new plan's memory.
        test = ABTest(Criteria(_MIN_PAIRS, config.pairs, doubling=True, warm_up_pairs=1))
        deadline = now + config.test_seconds
        if now >= self._window_end:
            self._window_end = now + config.window_seconds
            if self._replaced and now >= self._next_retest:
                self._experiment = _Experiment(*self._replaced, test, deadline, is_retest=True)
                return
            # A round of candidates is finished first. Otherwise, under work that keeps drifting, the last
            # ones would never be tested.
            if not self._candidates:
                self._propose_if_drifted()
        while self._candidates and not self._experiment:
            candidate = self._candidates.popleft()
            if (plan := candidate.build(self.plan)) is not None:
                self._experiment = _Experiment(candidate, plan, test, deadline, is_retest=False)

    def _propose_if_drifted(self) -> None:
        total = self._profile()
        window = total.since(self._before_window)
        if window.calls < self._config.window_calls:
            return
        self._before_window = total
        distance = self._distance(self._planned_for, window) if self._planned_for else 1.0
        if distance >= self._config.drift:
            self._planned_for = window
            candidates = list(self._propose(window))
            message = f"the work has drifted by {distance:.2f}; {len(candidates)} candidates"
            self._report("tuning_started", message, drift=round(distance, 4))
            self._candidates += candidates

    def _conclude(self, experiment: _Experiment[PlanT], result: Result | None) -> None:
        """`result` is None if too few pairs came before the deadline."""
        name = experiment.candidate.name
        if experiment.is_retest:
            self._schedule_retest()
        if not result:
            if not experiment.is_retest:
                message = f"{name}: too little such work came"
                self._report("tuning_rejected", message, candidate=name, reason="budget")
            return
        estimate, low, high = result.speedup.estimate, result.speedup.low, result.speedup.high
        facts: dict[str, Any] = {"candidate": name, "pairs": result.pairs}
        facts |= {"gain": round(estimate, 4), "low": round(low, 4), "high": round(high, 4)}
        speed = f"{estimate:.3f} times as fast"
        self._swaps += result.candidate_wins
        if result.candidate_wins and experiment.is_retest:
            self.plan, self._replaced = experiment.plan, None
            self._report("regression", f"{name}: rolled back, since that is {speed}", **facts)
        elif result.candidate_wins:
            self.plan, self._replaced = experiment.plan, (experiment.candidate, self.plan)
            self._backoff = 1
            self._schedule_retest()
            self._report("tuning_promoted", f"{name}: {speed}", **facts)
        elif not experiment.is_retest:
            message = f"{name}: {speed}, which is no clear gain"
            self._report("tuning_rejected", message, reason="no_gain", **facts)

    def _schedule_retest(self) -> None:
        self._next_retest = self._timer() + self._backoff * self._config.retest_seconds
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF)

    def _report(self, kind: Kind, message: str, **facts: Any) -> None:
        decision = {"kind": kind, "time": time.time(), **facts}
        self._decisions = (*self._decisions, decision)[-_DECISIONS_KEPT:]
        emit(kind, message, **facts)
