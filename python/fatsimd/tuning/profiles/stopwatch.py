"""Times the runs of one list of operations for a recorder.

The library adds to arrays that are only read when a profile is wanted, so an execution costs a few
dictionary look-ups, whatever the plan's length.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from fatsimd import _native
from fatsimd.core.planner import Operation
from fatsimd.tuning.profiles.profile import MOST_SPANS, Cost, Sizes, Span, add
from fatsimd.tuning.profiles.recorder import Recorder

_SAMPLED = 16  # one execution in that many of each size is timed by operation
_SHAPES_AT_ONCE = 64  # an execution leaves the caches cold, and there Python is several times slower


class _Tally:
    """One thread's executions of one size."""

    def __init__(self, timings: _native.Timings) -> None:
        self.timings = timings
        self.executions = self.timed = 0
        # As they were at the latest collection.
        self.known_executions = self.known_timed = 0
        self.known = timings.copy()
        self.known_picks = {index: list(picks) for index, picks in timings.picks.items()}


class Stopwatch:
    """If it is `sampled`, shapes are still exact, operations are estimates, and there are no spans."""

    def __init__(
        self,
        recorder: Recorder,
        operations: Sequence[Operation],
        rounded: Callable[[Sizes], Sizes],
        sampled: bool,
    ) -> None:
        """`rounded` gives an execution's sizes as the profile is to have them."""
        self._recorder, self._sites = recorder, [operation.site for operation in operations]
        self._rounded, self._every = rounded, _SAMPLED if sampled else 1
        # Products that follow one choice of experts need to count it only once.
        routed = {op.inputs[1]: index for index, op in enumerate(operations) if op.name == "experts"}
        self._experts = {index: operations[index].fields["experts"] for index in routed.values()}
        self._tallies: dict[tuple[int, int], _Tally] = {}  # by thread and rounded rows
        self._by_rows: dict[tuple[int, int], _Tally] = {}
        self._shapes: deque[tuple[Sizes, int]] = deque()
        self._recordings = 0 if sampled else MOST_SPANS // (len(operations) + 1)  # that may still be made
        self._recorded: deque[tuple[int, int, bytes]] = deque()
        self._tracks: dict[int, int] = {}
        self._traced_until: dict[int, int] = {}
        recorder.follow(self._collect)

    def execute(self, run: _native.Run, *sizes: int) -> None:
        """The first size is the number of rows."""
        key = threading.get_ident(), sizes[0]
        tally = self._by_rows.get(key) or self._start_tally(key[0], sizes)
        # The first takes page faults, so it must not stand for many; yet a size that is rare needs a time.
        timed = tally.executions < self._every or not tally.executions % self._every
        if run.timings is not (timings := tally.timings if timed else None):
            run.profile(timings)
        start = time.perf_counter_ns()
        run.execute(sizes[0])
        self._shapes.append((sizes, time.perf_counter_ns() - start))
        tally.executions += 1
        tally.timed += timed
        if self._recordings > 0:
            self._recordings -= 1
            self._recorded.append((*key, tally.timings.copy()))
        if len(self._shapes) >= _SHAPES_AT_ONCE:
            self._collect_shapes()

    def _start_tally(self, thread: int, sizes: Sizes) -> _Tally:
        if (key := (thread, self._rounded(sizes)[0])) not in self._tallies:
            self._tallies[key] = _Tally(_native.Timings(len(self._sites), self._experts))
        return self._by_rows.setdefault((thread, sizes[0]), self._tallies[key])

    def _collect(self) -> None:
        self._collect_shapes()
        for (_, size), tally in self._tallies.copy().items():
            if tally.timed > tally.known_timed:
                self._collect_tally(size, tally)
        while self._recorded:
            self._collect_spans(*self._recorded.popleft())

    def _collect_shapes(self) -> None:
        with contextlib.suppress(IndexError):  # the end, which another thread may reach first
            while True:
                sizes, nanoseconds = self._shapes.popleft()
                self._recorder.shape(self._rounded(sizes), 1, nanoseconds)

    def _collect_tally(self, size: int, tally: _Tally) -> None:
        executions, timed, latest = tally.executions, tally.timed, tally.timings.copy()
        weight = (executions - tally.known_executions) / (timed - tally.known_timed)
        costs: dict[str, Cost] = {}
        for site, now, before in zip(
            self._sites, *map(_native.Timings.read, (latest, tally.known)), strict=True
        ):
            add(costs, site, Cost(now[0] - before[0], now[1] - before[1]))
        for site, cost in costs.items():
            self._recorder.operation(site, size, round(weight * cost.calls), round(weight * cost.nanoseconds))
        for router, (index, picks) in enumerate(tally.timings.picks.items()):
            counts, known = list(picks), tally.known_picks[index]
            all_picks = round(weight * (sum(counts) - sum(known)))
            for expert, count in enumerate(counts):
                held = round(weight * (count - known[expert]))
                self._recorder.condition(f"router {router} picks expert {expert}", held, all_picks)
            tally.known_picks[index] = counts
        tally.known_executions, tally.known_timed, tally.known = executions, timed, latest

    def _collect_spans(self, thread: int, rows: int, copy: bytes) -> None:
        track, earlier = self._tracks.setdefault(thread, len(self._tracks)), self._traced_until.get(thread, 0)
        spans = [
            Span(site, track, start, end - start)
            for site, (calls, _, start, end) in zip(self._sites, _native.Timings.read(copy), strict=True)
            if calls and start > earlier  # or it had no rows this time
        ]
        if spans:
            start, end = spans[0].start, spans[-1].start + spans[-1].nanoseconds
            self._traced_until[thread] = end
            self._recorder.spans([Span(f"batch of {rows}", track, start, end - start), *spans])
