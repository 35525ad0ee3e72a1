"""The check at first use of kernels that we have never timed on hardware. This is its door: where
there are none, nothing behind it is imported."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fatsimd import _native
from fatsimd.core.events import emit
from fatsimd.core.planner import Operation
from fatsimd.tuning.settings import Setting, Shape, Tuning, enabled, operation_of

# Add a set once its kernels have been timed on real hardware, and those of all narrower sets too.
TIMED_SETS = frozenset({"scalar", "sse41", "avx2"})


class FirstUse(NamedTuple):
    narrower: Mapping[Shape, Mapping[str, str]]  # by operation, the set that replaces a slow default
    receipt: dict[str, Any]

    def tuning(self, operations: Iterable[Operation]) -> Tuning:
        sites = {operation.site for operation in operations} if self.narrower else set()
        return {
            shape: {site: Setting(isa) for site in sorted(sites) if (isa := isas.get(operation_of(site)))}
            for shape, isas in self.narrower.items()
        }


def check(sites: Iterable[str]) -> FirstUse:
    """Switches wrong kernels off, and finds the slow ones. An operation's name will do for its site."""
    _report_unmet_request()
    if not enabled():
        return FirstUse({}, {"status": "off", "reason": "FATSIMD_TUNE", "kernels": []})
    if _native.isa() in TIMED_SETS:
        return FirstUse({}, {"status": "not_needed", "reason": "timed_on_hardware", "kernels": []})
    from fatsimd.tuning.vetting import vet

    narrower, rows = vet({operation_of(site) for site in sites}, TIMED_SETS)
    return FirstUse(narrower, {"status": "checked", "reason": None, "kernels": rows})


@functools.cache
def _report_unmet_request() -> None:
    if os.environ.get("FATSIMD_ISA") and (isa := _native.info()["isa"])["requested"] != isa["resolved"]:
        facts = {name: isa[name] for name in ("requested", "resolved", "reason")}
        emit(
            "fallback",
            "FATSIMD_ISA asks for {requested}, but {resolved} runs: {reason}".format(**facts),
            **facts,
        )
