"""Executes runs of one list of operations, and gives their times to a recorder.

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
from fatsimd.tuning.profiles.recorder import Recorder
from fatsimd.tuning.profiles.tables import MAX_SPANS, Cost, Sizes, Span, add

_SAMPLING_PERIOD = 16  # when sampling, each operation is timed in one of this many executions of each size
# Executions are handed to the recorder in groups of this many. Each execution leaves the CPU's caches cold,
# and Python then runs several times slower.
_SHAPES_AT_ONCE = 64


class _Counters:
    """The counters for one thread's executions of one rounded number of rows."""

    def __init__(self, timings: _native.Timings) -> None:
        self.timings = timings
        self.executions = self.timed = 0
        # The same counters as they were when they last went to the recorder.
        self.recorded_executions = self.recorded_timed = 0
        self.recorded = timings.copy()
        self.recorded_picks = {index: list(picks) for index, picks in timings.picks.items()}


class PlanProfiler:
    """When `sampled`, shapes are still exact, the operations' costs are estimates, and there are no spans."""

    def __init__(
        self,
        recorder: Recorder,
        operations: Sequence[Operation],
        rounded: Callable[[Sizes], Sizes],
        sampled: bool,
    ) -> None:
        """`rounded` maps an execution's sizes to their bucket in the profile."""
        self._recorder, self._sites = recorder, [operation.site for operation in operations]
        self._rounded, self._period = rounded, _SAMPLING_PERIOD if sampled else 1
        # Several products follow one router's choice of experts. Only one of them counts the picks.
        routed = {op.inputs[1]: index for index, op in enumerate(operations) if op.name == "experts"}
        self._experts = {index: operations[index].fields["experts"] for index in routed.values()}
        self._counters: dict[tuple[int, int], _Counters] = {}  # by thread and rounded rows
        self._by_rows: dict[tuple[int, int], _Counters] = {}  # the same, by thread and exact rows
        self._shapes: deque[tuple[Sizes, int]] = deque()
        self._traces_left = 0 if sampled else MAX_SPANS // (len(operations) + 1)
        self._traces: deque[tuple[int, int, bytes]] = deque()  # a thread, its rows, and its timings
        self._tracks: dict[int, int] = {}
        self._traced_until: dict[int, int] = {}
        recorder.follow(self._collect)

    def execute(self, run: _native.Run, *sizes: int) -> None:
        """The first size is the number of rows."""
        key = threading.get_ident(), sizes[0]
        counters = self._by_rows.get(key) or self._find_counters(key[0], sizes)
        # The first executions are all timed. The very first takes page faults, so it must not stand for
        # others, and a size that is rare needs a time too.
        timed = counters.executions < self._period or not counters.executions % self._period
        if run.timings is not (timings := counters.timings if timed else None):
            run.profile(timings)
        start = time.perf_counter_ns()
        run.execute(sizes[0])
        self._shapes.append((sizes, time.perf_counter_ns() - start))
        counters.executions += 1
        counters.timed += timed
        if self._traces_left > 0:
            self._traces_left -= 1
            self._traces.append((*key, counters.timings.copy()))
        if len(self._shapes) >= _SHAPES_AT_ONCE:
            self._collect_shapes()

    def _find_counters(self, thread: int, sizes: Sizes) -> _Counters:
        if (key := (thread, self._rounded(sizes)[0])) not in self._counters:
            self._counters[key] = _Counters(_native.Timings(len(self._sites), self._experts))
        return self._by_rows.setdefault((thread, sizes[0]), self._counters[key])

    def _collect(self) -> None:
        self._collect_shapes()
        for (_, size), counters in self._counters.copy().items():
            if counters.timed > counters.recorded_timed:
                self._collect_counters(size, counters)
        while self._traces:
            self._collect_spans(*self._traces.popleft())

    def _collect_shapes(self) -> None:
        with contextlib.suppress(IndexError):  # the queue is empty; another thread may empty it at any time
            while True:
                sizes, nanoseconds = self._shapes.popleft()
                self._recorder.shape(self._rounded(sizes), 1, nanoseconds)

    def _collect_counters(self, size: int, counters: _Counters) -> None:
        executions, timed, latest = counters.executions, counters.timed, counters.timings.copy()
        weight = (executions - counters.recorded_executions) / (timed - counters.recorded_timed)
        costs: dict[str, Cost] = {}
        read = _native.Timings.read
        for site, now, before in zip(self._sites, read(latest), read(counters.recorded), strict=True):
            add(costs, site, Cost(now[0] - before[0], now[1] - before[1]))
        for site, cost in costs.items():
            self._recorder.operation(site, size, round(weight * cost.calls), round(weight * cost.nanoseconds))
        for router, (index, picks) in enumerate(counters.timings.picks.items()):
            counts, recorded = list(picks), counters.recorded_picks[index]
            all_picks = round(weight * (sum(counts) - sum(recorded)))
            for expert, count in enumerate(counts):
                held = round(weight * (count - recorded[expert]))
                self._recorder.condition(f"router {router} picks expert {expert}", held, all_picks)
            counters.recorded_picks[index] = counts
        counters.recorded_executions, counters.recorded_timed, counters.recorded = executions, timed, latest

    def _collect_spans(self, thread: int, rows: int, copy: bytes) -> None:
        track, earlier = self._tracks.setdefault(thread, len(self._tracks)), self._traced_until.get(thread, 0)
        spans = [
            Span(site, track, start, end - start)
            for site, (calls, _, start, end) in zip(self._sites, _native.Timings.read(copy), strict=True)
            if calls and start > earlier  # otherwise it had no rows in this execution
        ]
        if spans:
            start, end = spans[0].start, spans[-1].start + spans[-1].nanoseconds
            self._traced_until[thread] = end
            self._recorder.spans([Span(f"batch of {rows}", track, start, end - start), *spans])
