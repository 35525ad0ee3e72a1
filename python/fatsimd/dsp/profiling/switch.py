"""Runs one stream on several executables. Between two blocks its state can move from one to another."""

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
from fatsimd.dsp.profiling.counters import FULL, StreamCounters
from fatsimd.dsp.profiling.hints import AXES, value_condition
from fatsimd.dsp.runtime.streams import kernel_lines, require_memory
from fatsimd.tuning.profiles.recorder import Recorder
from fatsimd.tuning.profiles.replanner import Replanner
from fatsimd.tuning.profiles.tables import MAX_SPANS

_MAX_VALUE_CONDITIONS = 256  # different values of parameters that one profile counts


@dataclass(frozen=True, eq=False)
class Instance:
    """An executable with the memory to run it. The memory is freed soon after the instance is dropped."""

    executable: Executable
    native: streams.Stream
    guard: dict[str, bytes]  # the values of the parameters that it was specialized for


class StreamSwitch:
    """Has the methods of the library's stream, and passes each block to the instance that should run it.

    The audio thread never takes the lock.
    """

    # While the choice of an instance cannot change, this is the library's own method, at no extra cost.
    process: Callable[[Floats | None, Floats], None]

    def __init__(self, executables: Sequence[Executable], threads: int, period: int, subject: str) -> None:
        """The first executable is the general one, and the last is the preferred one."""
        self._threads, self._period, self._graph = threads, period, executables[0].graph
        self._names = {lane: name for name, lane in executables[0].image.first_lanes.items()}
        self._counters: list[tuple[weakref.ref[Instance], StreamCounters]] = []
        self._lock = threading.RLock()
        self._moves, self._recorded_moves, self._conditions = Counter[str](), Counter[str](), set[str]()
        self._switching_seconds = 0.0
        self.recorder = Recorder(subject, AXES)
        self.recorder.follow(self._collect)
        self.replanner: Replanner[Instance] | None = None
        self.faults = streams.no_faults()
        instances = [self.instantiate(executable) for executable in executables]
        self.general, self.preferred = instances[0], instances[-1]
        self._start()

    def _start(self) -> None:
        self.current, self.changes = self.general, 0
        self._targets = {name: np.array(p.default, np.float32) for name, p in self._graph.parameters.items()}
        self._values = {name: values.tobytes() for name, values in self._targets.items()}
        self._ramp_ends: dict[str, int] = {}  # the frame at which each parameter's last ramp ends
        self._retired: list[dict[str, Any]] = []  # the receipt's lines of instances that are gone
        self.process = self._choose_and_process

    def instantiate(self, executable: Executable) -> Instance:
        """Any thread may call this."""
        require_memory("the stream", sum(executable.image.sizes.values()))
        native = streams.Stream(
            executable.image.words, executable.image.constants, executable.loops, None, self._threads
        )
        native.reset(self._period)
        native.faults = self.faults
        counters = StreamCounters(executable, native)
        if self._period == FULL:
            counters.trace = np.full((MAX_SPANS, 3), 0, np.uint64)  # unlike zeros, it commits the pages now
            native.trace(counters.trace)
        resting = executable.options.hints.resting if executable.options.hints else {}
        guard = {name: np.array(values, np.float32).tobytes() for name, values in resting.items()}
        instance = Instance(executable, native, guard)
        with self._lock:
            self._counters.append((weakref.ref(instance), counters))
        return instance

    def set(self, first: int, values: Floats) -> None:
        name, native = self._names[first], self.current.native
        native.set(first, values)
        if (differs := values != self._targets[name]).any():  # as in the library, -0 does not replace 0
            self._targets[name] = np.where(differs, values, self._targets[name])
            self._values[name] = self._targets[name].tobytes()
            if frames := native.frames():
                self._ramp_ends[name] = frames + self._graph.parameters[name].ramp
                self._moves[name] += 1
            self.process = self._choose_and_process

    def _choose(self, wanted: Instance) -> bool:
        """Switches to `wanted` if the parameters have the values of its guard and have finished ramping to
        them, and otherwise to the general instance. Returns whether that holds until a parameter is set."""
        guard_holds = wanted.guard.items() <= self._values.items()
        is_ramping = False
        if guard_holds and self._ramp_ends:
            frames = self.current.native.frames()
            self._ramp_ends = {name: end for name, end in self._ramp_ends.items() if end > frames}
            is_ramping = not self._ramp_ends.keys().isdisjoint(wanted.guard)
        self._switch_to(wanted if guard_holds and not is_ramping else self.general)
        return not is_ramping

    def _switch_to(self, instance: Instance) -> None:
        if instance is not (last := self.current):
            start = time.perf_counter()
            instance.native.adopt(instance.executable.image.states, last.native, last.executable.image.states)
            self.current = instance
            self.changes += 1
            self._switching_seconds += time.perf_counter() - start

    def timer(self) -> float:
        """A clock for A/B tests. It leaves out the time of switching, which only a test spends so often."""
        return time.perf_counter() - self._switching_seconds

    def _choose_and_process(self, block: Floats | None, out: Floats) -> None:
        is_settled = self._choose(self.replanner.begin(len(out)) if self.replanner else self.preferred)
        if is_settled and not self.replanner:
            self.process = self.current.native.process
        self.current.native.process(block, out)
        if self.replanner:
            self.replanner.end()

    def reset(self, timed: int) -> None:
        """The profile is kept, and so is its sampling period: `timed` is ignored."""
        with self._lock:
            self._collect()
            for _, counters in self._counters:
                counters.native.reset(self._period)
                counters.recorded.clear()
            self._start()

    def close(self) -> None:
        """Breaks the reference cycles, so that the memory is freed without the garbage collector."""
        self.replanner = None
        del self.process, self.recorder

    def report(self) -> dict[str, Any]:
        return self.current.native.report()

    def kernels(self) -> list[dict[str, Any]]:
        """A receipt's lines, for all instances that have run since the last reset."""
        with self._lock:
            return _sum_lines(self._retired, *(self._lines(counters) for _, counters in self._counters))

    def _lines(self, counters: StreamCounters) -> list[dict[str, Any]]:
        return kernel_lines(counters.executable, counters.native.report(), bool(self._period))

    def _collect(self) -> None:
        with self._lock:
            blocks = 0
            for reference, counters in list(self._counters):
                is_dropped = reference() is None  # read first, so that no later block goes unrecorded
                blocks += counters.record(self.recorder)
                if is_dropped:
                    self._retired = _sum_lines(self._retired, self._lines(counters))
                    self._counters = [entry for entry in self._counters if entry[1] is not counters]
            if not blocks:
                return
            for name in self._graph.parameters:
                value, moves = value_condition(name, self._targets[name]), self._moves[name]
                moved, self._recorded_moves[name] = moves - self._recorded_moves[name], moves
                self.recorder.parameter(name, min(moved, blocks), blocks)
                if not moved and (value in self._conditions or len(self._conditions) < _MAX_VALUE_CONDITIONS):
                    self._conditions.add(value)
                    self.recorder.condition(value, blocks, blocks)


def _sum_lines(*receipts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    totals: dict[tuple[str, ...], dict[str, Any]] = {}
    for line in (line for lines in receipts for line in lines):
        before = totals.get(key := (line["requested"], line["effective"], line["reason"]), {})
        totals[key] = line | {n: line[n] + before.get(n, 0) for n in ("calls", "nanoseconds") if n in line}
    return list(totals.values())
