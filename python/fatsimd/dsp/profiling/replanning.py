"""The candidates that a drifted profile suggests for a running stream, and the thread that builds them."""

import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fatsimd.dsp.driver import executables
from fatsimd.dsp.passes.options import Hints
from fatsimd.dsp.profiling.advice import advise
from fatsimd.dsp.profiling.switching import Runner, Switch
from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.profiles.replanner import Candidate, Replanner

# Each changes one field of the advice of the plan in force.
_CANDIDATES = {
    "resting parameters": "resting",
    "rare sides": "rare",
    "tiles for the blocks": "block",
    "tasks by measured cost": "cycles",
}


@functools.cache
def _queue(_process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """Of one thread for all streams. It is started beforehand, since starting a thread waits for it."""
    work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            work.get()()

    threading.Thread(target=serve, name="fatsimd-replanner", daemon=True).start()
    return work


def _changed(switch: Switch, field: str, value: Any, runner: Runner) -> Runner | None:
    old = runner.plan
    if getattr(advice := old.options.hints or Hints(), field) == value:
        return None
    new = executables.build(old.graph, replace(old.options, hints=replace(advice, **{field: value})))
    if field != "resting" and np.array_equal(new.image.words, old.image.words):
        return None
    return switch.runner(executables.link([new])[0])


def replanner(switch: Switch, **how: Any) -> Replanner[Runner]:
    """`how` replaces arguments of the Replanner."""

    def propose(window: Profile) -> Iterator[Candidate]:
        advice = advise(window, switch.general.plan.graph, switch.general.plan.options)
        for name, field in _CANDIDATES.items():
            yield Candidate(name, functools.partial(_changed, switch, field, getattr(advice, field)))

    how = {"timer": switch.timer, "background": _queue(os.getpid()).put} | how
    return Replanner(switch.preferred, switch.recorder.profile, propose, **how)
