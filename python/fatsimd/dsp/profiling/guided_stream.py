"""A stream that records a profile, follows one, or re-plans itself, with the candidates for that."""

import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fatsimd.dsp.driver import executables, explanation
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.passes.options import Hints
from fatsimd.dsp.profiling.hints import hints_from
from fatsimd.dsp.profiling.switch import Instance, StreamSwitch
from fatsimd.dsp.runtime.streams import Stream
from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.profiles.replanner import Candidate, Replanner

# Each candidate's name, and the one field of the current hints that it changes.
_CANDIDATES = {
    "resting parameters": "resting",
    "rare sides": "rare",
    "tiles for the blocks": "block",
    "tasks by measured cost": "cycles",
}


class GuidedStream(Stream):
    def __init__(
        self, executables: Sequence[Executable], threads: int, period: int, subject: str, replan: bool
    ) -> None:
        self._switch = StreamSwitch(executables, threads, period, subject)
        self._switch.replanner = replanner(self._switch) if replan else None
        weakref.finalize(self, self._switch.close).atexit = False
        self._begin(executables[0], self._switch, bool(period))

    def profile(self) -> Profile:
        return self._switch.recorder.profile() if self._profile else super().profile()

    def explain(self) -> str:
        return explanation.explain(self._switch.current.executable, set())

    @property
    def receipt(self) -> dict[str, Any]:
        switch, instance = self._switch, self._switch.current
        return self._receipt(instance.executable, instance.native.report()) | {
            "kernels": switch.kernels(),
            "specialized": sorted(instance.guard),
            "plan_changes": switch.changes,
            "replanning": switch.replanner and switch.replanner.receipt(),
        }


@functools.cache
def _queue(_process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """Feeds one thread, which serves all streams of this process. It starts ahead of time, because the
    audio thread must not wait for a thread to start. The argument gives a forked child a new one."""
    work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            work.get()()

    threading.Thread(target=serve, name="fatsimd-replanner", daemon=True).start()
    return work


def _with_hint(switch: StreamSwitch, field: str, value: Any, instance: Instance) -> Instance | None:
    """The instance with one hint changed, or None if that would make no difference."""
    old = instance.executable
    if getattr(hints := old.options.hints or Hints(), field) == value:
        return None
    new = executables.build(old.graph, replace(old.options, hints=replace(hints, **{field: value})))
    if field != "resting" and np.array_equal(new.image.words, old.image.words):
        return None
    return switch.instantiate(executables.link([new])[0])


def replanner(switch: StreamSwitch, **options: Any) -> Replanner[Instance]:
    """`options` override the Replanner's keyword arguments."""

    def propose(window: Profile) -> Iterator[Candidate]:
        general = switch.general.executable
        hints = hints_from(window, general.graph, general.options)
        for name, field in _CANDIDATES.items():
            yield Candidate(name, functools.partial(_with_hint, switch, field, getattr(hints, field)))

    options = {"timer": switch.timer, "background": _queue(os.getpid()).put} | options
    return Replanner(switch.preferred, switch.recorder.profile, propose, **options)
