"""What a stretch of work costs this process. A cost is a number, or the reason why there is none."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from fatsimd._native.counters import counting
from fatsimd.core import sensors
from fatsimd.core.receipt import unknown
from fatsimd.devtools.bench.report import Record

Costs = dict[str, float | str]


@contextlib.contextmanager
def metering() -> Iterator[Costs]:
    """The costs are filled in at the end. The clocks are read innermost, so they miss the other readings."""
    costs: Costs = {}
    before = _totals()
    with counting() as events:
        wall, cpu = time.perf_counter(), time.process_time()
        yield costs
        costs.update(wall_seconds=time.perf_counter() - wall, cpu_seconds=time.process_time() - cpu)
        costs["clock_mhz"] = _sensed(sensors.clock_mhz())
    costs["temperature_celsius"] = _sensed(sensors.temperature_celsius())
    costs.update(events)
    for name, after in _totals().items():
        start = before[name]
        if isinstance(start, str) or isinstance(after, str):
            costs[name] = start if isinstance(start, str) else after
        else:
            costs[name] = after - start if after >= start else "the counter wrapped"


def mean_costs(samples: Sequence[Costs]) -> Record:
    means: Record = {}
    for name, first in samples[0].items():
        numbers = [value for sample in samples if not isinstance(value := sample[name], str)]
        means |= {name: sum(numbers) / len(numbers)} if numbers else unknown(name, str(first))
    if means["instructions"] is not None and means["cycles"]:
        return means | {"ipc": means["instructions"] / means["cycles"]}
    return means | unknown("ipc", means.get("cycles_reason") or means.get("instructions_reason", "no cycles"))


def _sensed(reading: sensors.Reading) -> float | str:
    return str(reading.reason) if reading.value is None else reading.value


def _totals() -> Costs:
    totals: Costs = {"energy_joules": _sensed(sensors.energy_joules())}
    totals["storage_bytes_read"] = _from_proc("io", "read_bytes", 1)
    if sys.platform == "win32":
        return totals | dict.fromkeys(("page_faults", "major_page_faults"), "Windows has no getrusage")
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return totals | {"page_faults": usage.ru_minflt + usage.ru_majflt, "major_page_faults": usage.ru_majflt}


def _from_proc(file: str, field: str, unit: int) -> float | str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self", file).read_text(errors="replace").splitlines():
            if line.startswith(f"{field}:"):
                return unit * int(line.split()[1])
    return f"the system has no {field} in /proc/self/{file}"


def forget_peak() -> bool:
    """Whether the peak of resident memory now starts anew, and so leaves out earlier measurements."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def resident_memory(peak_is_ours: bool) -> Record:
    peak = _from_proc("status", "VmHWM", 1024) if peak_is_ours else "the system cannot reset a process's peak"
    memory: Record = {}
    for name, value in {"resident_bytes": _from_proc("status", "VmRSS", 1024), "peak_bytes": peak}.items():
        memory |= unknown(name, value) if isinstance(value, str) else {name: value}
    return memory
