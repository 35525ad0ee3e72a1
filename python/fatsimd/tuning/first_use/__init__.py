"""The check at first use of kernels that the project has not timed on hardware.

A wrong kernel is switched off, and a slow one gives way to a narrower one. Where only timed instruction
sets run, the modules that do this are not imported.
"""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fatsimd import _native
from fatsimd.core.events import emit
from fatsimd.core.planner import Operation
from fatsimd.tuning.settings import Setting, Shape, Tuning, enabled, operation_of

# Add an instruction set once its kernels, and those of all narrower sets, have been timed on the CPUs of
# each vendor that has it.
TIMED_SETS = frozenset({"scalar", "sse41", "avx2"})


class FirstUse(NamedTuple):
    narrower: Mapping[Shape, Mapping[str, str]]  # by operation, the instruction set to use instead
    receipt: dict[str, Any]

    def tuning(self, operations: Iterable[Operation]) -> Tuning:
        sites = {operation.site for operation in operations} if self.narrower else set()
        return {
            shape: {site: Setting(isa) for site in sorted(sites) if (isa := isas.get(operation_of(site)))}
            for shape, isas in self.narrower.items()
        }


def check(sites: Iterable[str]) -> FirstUse:
    """Switches wrong kernels off, and finds the slow ones. An operation's name may stand for a site."""
    _report_unmet_request()
    if not enabled():
        return FirstUse({}, {"status": "off", "reason": "FATSIMD_TUNE", "kernels": []})
    if _native.isa() in TIMED_SETS:
        return FirstUse({}, {"status": "not_needed", "reason": "timed_on_hardware", "kernels": []})
    from fatsimd.tuning.first_use.checker import check_kernels

    narrower, rows = check_kernels({operation_of(site) for site in sites}, TIMED_SETS)
    return FirstUse(narrower, {"status": "checked", "reason": None, "kernels": rows})


@functools.cache
def _report_unmet_request() -> None:
    if os.environ.get("FATSIMD_ISA") and (isa := _native.info()["isa"])["requested"] != isa["resolved"]:
        facts = {name: isa[name] for name in ("requested", "resolved", "reason")}
        message = "FATSIMD_ISA asks for {requested}, but {resolved} runs: {reason}".format(**facts)
        emit("fallback", message, **facts)
