"""A stream that records a profile, follows one, or both."""

import weakref
from collections.abc import Sequence
from typing import Any

from fatsimd.dsp.driver import explanation
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.profiling.candidates import replanner
from fatsimd.dsp.profiling.switch import StreamSwitch
from fatsimd.dsp.runtime.streams import Stream
from fatsimd.tuning.profiles.profile import Profile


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
