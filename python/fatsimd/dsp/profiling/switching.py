"""One stream's audio through several plans, which hand its state on between two blocks."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fatsimd._native import streams
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.ir import Floats
from fatsimd.dsp.profiling.advice import AXES, setting
from fatsimd.dsp.profiling.recording import FULL, Account, record
from fatsimd.dsp.runtime.streams import kernel_lines, require_memory
from fatsimd.tuning.profiles.profile import MOST_SPANS
from fatsimd.tuning.profiles.recorder import Recorder
from fatsimd.tuning.profiles.replanner import Replanner

_MOST_SETTINGS = 256  # that one profile names


@dataclass(frozen=True, eq=False)
class Runner:
    """A plan with its memory. That is freed soon after nothing holds the runner."""

    plan: Executable
    native: streams.Stream
    assumed: dict[str, bytes]  # the parameters' values for which alone it is right


class Switch:
    """Stands in for the library's stream. The thread that processes never takes its lock."""

    process: Callable[[Floats | None, Floats], None]  # the library's own, while no choice is to be made

    def __init__(self, plans: Sequence[Executable], threads: int, period: int, subject: str) -> None:
        """The first plan is the general one, and the last is the one to prefer."""
        self._threads, self._period, self._graph = threads, period, plans[0].graph
        self._names = {lane: name for name, lane in plans[0].image.first_lanes.items()}
        self._accounts: list[tuple[weakref.ref[Runner], Account]] = []
        self._lock = threading.RLock()
        self._moves, self._recorded_moves, self._settings = Counter[str](), Counter[str](), set[str]()
        self._copying = 0.0
        self.recorder = Recorder(subject, AXES)
        self.recorder.follow(self._collect)
        self.replanner: Replanner[Runner] | None = None
        self.faults = streams.no_faults()
        runners = [self.runner(plan) for plan in plans]
        self.general, self.preferred = runners[0], runners[-1]
        self._start()

    def _start(self) -> None:
        self.current, self.changes = self.general, 0
        self._targets = {name: np.array(p.default, np.float32) for name, p in self._graph.parameters.items()}
        self._values = {name: values.tobytes() for name, values in self._targets.items()}
        self._arrivals: dict[str, int] = {}  # the frame at which each parameter's last ramp ends
        self._retired: list[dict[str, Any]] = []
        self.process = self._choose_and_process

    def runner(self, plan: Executable) -> Runner:
        """Any thread may make one."""
        require_memory("the stream", sum(plan.image.sizes.values()))
        native = streams.Stream(plan.image.words, plan.image.constants, plan.loops, None, self._threads)
        native.reset(self._period)
        native.faults = self.faults
        account = Account(plan, native)
        if self._period == FULL:
            account.trace = np.full((MOST_SPANS, 3), 0, np.uint64)  # unlike zeros, it commits the pages now
            native.trace(account.trace)
        resting = plan.options.hints.resting if plan.options.hints else {}
        runner = Runner(
            plan, native, {name: np.array(v, np.float32).tobytes() for name, v in resting.items()}
        )
        with self._lock:
            self._accounts.append((weakref.ref(runner), account))
        return runner

    def set(self, first: int, values: Floats) -> None:
        name, native = self._names[first], self.current.native
        native.set(first, values)
        if (differs := values != self._targets[name]).any():  # as in the library, -0 does not replace 0
            self._targets[name] = np.where(differs, values, self._targets[name])
            self._values[name] = self._targets[name].tobytes()
            if frames := native.frames():
                self._arrivals[name] = frames + self._graph.parameters[name].ramp
                self._moves[name] += 1
            self.process = self._choose_and_process

    def _choose(self, wanted: Runner) -> bool:
        """Hands over to `wanted` if its guard allows that, or else to the general plan. Returns whether the
        choice holds until a parameter is set."""
        fits = wanted.assumed.items() <= self._values.items()
        waits = False
        if fits and self._arrivals:
            frames = self.current.native.frames()
            self._arrivals = {name: end for name, end in self._arrivals.items() if end > frames}
            waits = not self._arrivals.keys().isdisjoint(wanted.assumed)
        self.hand_over(wanted if fits and not waits else self.general)
        return not waits

    def hand_over(self, runner: Runner) -> None:
        if runner is not (last := self.current):
            start = time.perf_counter()
            runner.native.adopt(runner.plan.image.states, last.native, last.plan.image.states)
            self.current = runner
            self.changes += 1
            self._copying += time.perf_counter() - start

    def timer(self) -> float:
        """It stands still during a hand-over, which only a test has to pay for."""
        return time.perf_counter() - self._copying

    def _choose_and_process(self, block: Floats | None, out: Floats) -> None:
        holds = self._choose(self.replanner.begin(len(out)) if self.replanner else self.preferred)
        if holds and not self.replanner:
            self.process = self.current.native.process
        self.current.native.process(block, out)
        if self.replanner:
            self.replanner.end()

    def reset(self, timed: int) -> None:
        """The profile is kept, and goes on as it was asked for."""
        with self._lock:
            self._collect()
            for _, account in self._accounts:
                account.native.reset(self._period)
                account.recorded.clear()
            self._start()

    def close(self) -> None:
        """Drops what refers back to it, so that its memory does not wait for the garbage collector."""
        self.replanner = None
        del self.process, self.recorder

    def report(self) -> dict[str, Any]:
        return self.current.native.report()

    def kernels(self) -> list[dict[str, Any]]:
        """A receipt's lines, for all plans that have run since the last reset."""
        with self._lock:
            return _added(self._retired, *(self._lines(account) for _, account in self._accounts))

    def _lines(self, account: Account) -> list[dict[str, Any]]:
        return kernel_lines(account.plan, account.native.report(), bool(self._period))

    def _collect(self) -> None:
        with self._lock:
            blocks = 0
            for entry in list(self._accounts):
                is_over = entry[0]() is None
                blocks += record(entry[1], self.recorder)
                if is_over:
                    self._retired = _added(self._retired, self._lines(entry[1]))
                    self._accounts = [each for each in self._accounts if each is not entry]
            for name in self._graph.parameters if blocks else ():
                value, moves = setting(name, self._targets[name]), self._moves[name]
                moved, self._recorded_moves[name] = moves - self._recorded_moves[name], moves
                self.recorder.parameter(name, min(moved, blocks), blocks)
                if not moved and (value in self._settings or len(self._settings) < _MOST_SETTINGS):
                    self._settings.add(value)
                    self.recorder.condition(value, blocks, blocks)


def _added(*receipts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    totals: dict[tuple[str, ...], dict[str, Any]] = {}
    for line in (line for lines in receipts for line in lines):
        before = totals.get(key := (line["requested"], line["effective"], line["reason"]), {})
        totals[key] = line | {n: line[n] + before.get(n, 0) for n in ("calls", "nanoseconds") if n in line}
    return list(totals.values())
