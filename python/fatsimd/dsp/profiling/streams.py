"""A stream that records a profile, follows one, or both."""

import weakref
from collections.abc import Sequence
from typing import Any

from fatsimd.dsp.driver import explanation
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.profiling.replanning import replanner
from fatsimd.dsp.profiling.switching import Switch
from fatsimd.dsp.runtime.streams import Stream
from fatsimd.tuning.profiles.profile import Profile


class GuidedStream(Stream):
    def __init__(
        self, plans: Sequence[Executable], threads: int, period: int, subject: str, replan: bool
    ) -> None:
        self._switch = Switch(plans, threads, period, subject)
        self._switch.replanner = replanner(self._switch) if replan else None
        weakref.finalize(self, self._switch.close).atexit = False
        self._begin(plans[0], self._switch, bool(period))

    def profile(self) -> Profile:
        return self._switch.recorder.profile() if self._profile else super().profile()

    def explain(self) -> str:
        return explanation.explain(self._switch.current.plan, set())

    @property
    def receipt(self) -> dict[str, Any]:
        switch, runner = self._switch, self._switch.current
        return self._receipt(runner.plan, runner.native.report()) | {
            "kernels": switch.kernels(),
            "specialized": sorted(runner.assumed),
            "plan_changes": switch.changes,
            "replanning": switch.replanner and switch.replanner.receipt(),
        }
