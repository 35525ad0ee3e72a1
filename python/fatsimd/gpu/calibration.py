"""How fast a device is at a few basic things, and which work-group size suits a kernel. Both are cached."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fatsimd.core.caches import read_record, write_record
from fatsimd.core.events import emit
from fatsimd.gpu.device import Device
from fatsimd.tuning.settings import enabled

_SCHEMA = 1
_SECONDS = 0.004  # a timing must take at least this long
_TRANSFER = 8 << 20  # bytes
_GAIN = 1.05  # the speed-up that another work-group size needs to replace the default

WARP = 32  # the work-items that a GPU runs in lockstep
STEP = 8  # the operations in one step of the kernel below

# A step is like a round of a real kernel: a load, operations that wait for each other, a store and a barrier.
_SOURCE = """
KERNEL steps(GLOBAL float *cells, uint32_t count) {
    for (uint32_t step = 0; step < count; step++) {
        const float x = cells[ITEM * 2 + step % 2];
        cells[ITEM * 2 + (step + 1) % 2] = (((x * 0.5f + 0.25f) * x + 0.125f) * x + 0.25f) * 0.5f + 0.125f;
        BARRIER();
    }
}
"""
_measured: dict[str, "Speeds"] = {}


class Speeds(NamedTuple):
    """Seconds."""

    launch: float  # and waiting for it
    byte: float  # from or to an ordinary array, through pinned memory
    latency: float  # of a step in a group that runs alone
    throughput: float  # of one item's step on a full device


def best_seconds(run: Callable[[], object], repeats: int = 3) -> float:
    """The fastest of some runs after a warm-up, in which a driver may still compile."""
    run()
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        timings.append(time.perf_counter() - start)
    return min(timings)


def _measure(device: Device) -> Speeds:
    kernel, queue = device.compile(_SOURCE)["steps"], device.queue()
    size, full = min(WARP, device.largest_group(kernel)), 32 * device.traits.units
    buffer, pinned = device.buffer(max(_TRANSFER, 8 * full * size)), device.pinned(_TRANSFER)
    ordinary = np.zeros(_TRANSFER, np.uint8)

    def seconds(groups: int, count: int) -> float:
        def run() -> None:
            queue.launch(kernel, groups, size, buffer, np.uint32(count))
            queue.finish()

        return best_seconds(run)

    def seconds_per_step(groups: int) -> float:
        count = 4
        while (spent := seconds(groups, count)) < _SECONDS + 4 * launch and count < 1 << 24:
            count *= 4
        return spent / count

    def round_trip() -> None:
        pinned[:] = ordinary
        queue.write(buffer, pinned)
        queue.read(pinned, buffer)
        queue.finish()
        ordinary[:] = pinned

    byte = best_seconds(round_trip) / (2 * _TRANSFER)
    queue.zero(buffer)
    launch = seconds(1, 0)
    return Speeds(launch, byte, seconds_per_step(1), seconds_per_step(full) / (full * size))


def speeds(device: Device, *, afresh: bool = False) -> Speeds:
    name = f"gpu/speeds-{device.key(_SOURCE)}.json"
    if afresh or name not in _measured:
        record = (read_record(name, _SCHEMA) if enabled() and not afresh else None) or {}
        stored = [record.get(field) for field in Speeds._fields]
        valid = [value for value in stored if isinstance(value, float) and 0 < value < math.inf]
        _measured[name] = Speeds(*valid) if valid == stored else _measure(device)
        if valid != stored and enabled():
            write_record(name, _SCHEMA, {"device": device.traits.name, **_measured[name]._asdict()})
    return _measured[name]


def tuned_group_size(device: Device, work: str, sizes: Sequence[int], run: Callable[[int], object]) -> int:
    """The size at which `run` is fastest. The first is the default, and `work` names what `run` does."""
    if len(sizes) == 1 or not enabled():
        return sizes[0]
    name = f"gpu/groups-{device.key(work)}.json"
    if (stored := (read_record(name, _SCHEMA) or {}).get("size")) in sizes:
        return sizes[sizes.index(stored)]
    emit("tuning_started", f"work-group sizes on {device}", device=device.label, sizes=list(sizes))
    seconds = {size: best_seconds(functools.partial(run, size)) for size in sizes}
    best = min(sizes, key=lambda size: seconds[size] * (1 if size == sizes[0] else _GAIN))
    if best == sizes[0]:
        reason = f"no size beats the default of {best}"
        emit("tuning_rejected", f"work-groups on {device}: {reason}", device=device.label, reason=reason)
    else:
        gain = f"{seconds[sizes[0]] / seconds[best]:.2f} times as fast"
        emit("tuning_promoted", f"work-groups of {best} on {device}: {gain}", device=device.label, size=best)
    write_record(name, _SCHEMA, {"device": device.traits.name, "size": best})
    return best
