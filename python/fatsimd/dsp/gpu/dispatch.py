"""Spreads a batch over devices. Each device has several workers, each on a thread of its own, so that some
copy while others compute."""

import collections
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fatsimd.dsp import ir
from fatsimd.dsp.gpu.emitter import Code
from fatsimd.dsp.gpu.workers import Worker, kernel_records
from fatsimd.dsp.ir import Floats
from fatsimd.dsp.runtime.clips import ClipBatch, stacked
from fatsimd.gpu.device import Device
from fatsimd.gpu.errors import DeviceError

WORKERS = 4  # for each device
TUNED_FROM = 1 << 25  # frames; a smaller batch is over before tuning would be
_PINNED = 32 << 20  # bytes, for a worker's input and for its output


class TransferShape(NamedTuple):
    clips: int
    frames: int


@dataclass
class DeviceReport:
    device: Device
    clips: int = 0
    nbytes: int = 0  # of audio, both ways
    group_size: int = 0
    calls: collections.Counter[str] = field(default_factory=collections.Counter)
    faulty: list[int] = field(default_factory=list)  # clips that may have NaN or infinity
    failure: DeviceError | None = None

    def kernels(self, reason: str) -> list[dict[str, Any]]:
        return kernel_records(self.device, self.calls, reason)

    def record(self) -> dict[str, Any]:
        return {
            "device": self.device.label,
            "name": self.device.traits.name,
            "driver": self.device.traits.driver,
            "clips": self.clips,
            "bytes": self.nbytes,
            "group_size": self.group_size,
            "failure": self.failure and str(self.failure),
        }


def choose_shape(batch: ClipBatch, code: Code, devices: Sequence[Device]) -> TransferShape:
    """Gives every worker a part, as far as half of a device's memory and the pinned buffers allow."""
    graph = code.flow.graph
    frame = 4 * max(graph.channels, graph.output_channels)
    room = min(min(each.traits.memory // (2 * WORKERS), each.traits.largest_buffer) for each in devices)
    clips = -(-len(batch.lengths) // (WORKERS * len(devices)))
    clips = max(1, min(clips, (room - 2 * _PINNED) // max(4 * code.floats, 1), _PINNED // (frame * ir.TICK)))
    frames = min(code.span, max(batch.lengths) + ir.TICK - 1, _PINNED // (frame * clips))
    return TransferShape(clips, max(frames // ir.TICK, 1) * ir.TICK)


def parameter_rows(batch: ClipBatch, numbers: Sequence[int]) -> Floats:
    columns = [np.empty((len(numbers), 0), np.float32)]
    for name, parameter in batch.executable.graph.parameters.items():
        default = np.array(parameter.default, np.float32)
        values = np.array([batch.params[number].get(name, default) for number in numbers])
        # As in a stream, setting -0 where the default is 0 changes nothing.
        columns.append(np.where(values == default, default, values))
    return np.concatenate(columns, axis=1)


def _render_part(batch: ClipBatch, worker: Worker, part: Sequence[int], stop: threading.Event) -> int:
    """The part's longest clips come first. Returns the bytes that it moved."""
    worker.begin(parameter_rows(batch, part))
    moved, longest = 0, batch.lengths[part[0]]
    for first in range(0, longest, worker.frames):
        if stop.is_set():
            break
        while batch.lengths[part[-1]] <= first:
            part = part[:-1]
        frames = min(worker.frames, longest - first)
        source, result = worker.staging(len(part), frames)
        for rows, clips in stacked(batch.inputs, part) if source.size else ():
            piece = clips[:, first : first + frames]
            source[rows, : piece.shape[1]] = piece
            source[rows, piece.shape[1] :] = 0
        worker.advance(len(part), first, frames)
        for rows, clips in stacked(batch.outputs, part):
            piece = clips[:, first : first + frames]
            piece[:] = result[rows, : piece.shape[1]]
        moved += source.nbytes + result.nbytes
    return moved


def _render_parts(
    batch: ClipBatch, code: Code, shape: TransferShape, reports: list[DeviceReport], parts: list[list[int]]
) -> list[list[int]]:
    """Returns the parts that were left undone because their devices failed."""
    slots = (reports * WORKERS)[: len(parts)]
    waiting, left = collections.deque(parts[len(slots) :]), list[list[int]]()
    stop, lock = threading.Event(), threading.Lock()
    tuning = {report.device: threading.Lock() for report in reports}

    def work(report: DeviceReport, part: list[int]) -> None:
        try:
            with tuning[report.device]:  # the others wait, or they would disturb the timing
                worker = Worker(report.device, code, *shape)
                if not report.group_size and sum(batch.lengths) >= TUNED_FROM:
                    worker.tune(parameter_rows(batch, part[:1] * shape.clips))
                worker.group_size = report.group_size = report.group_size or worker.group_size
            while part and not stop.is_set():
                moved, faulty = _render_part(batch, worker, part, stop), worker.met_faults()
                with lock:
                    report.clips, report.nbytes = report.clips + len(part), report.nbytes + moved
                    report.faulty += part if faulty else []
                    report.calls += worker.calls
                    worker.calls.clear()
                    part = waiting.popleft() if waiting else []
        except DeviceError as error:
            report.failure = report.failure or error
            left.append(part)

    with ThreadPoolExecutor(len(slots), "fatsimd-gpu") as pool:
        try:
            list(pool.map(work, slots, parts))
        finally:
            stop.set()  # after Ctrl-C
    return [*left, *waiting]


def run(batch: ClipBatch, code: Code, devices: Sequence[Device]) -> tuple[list[DeviceReport], list[int]]:
    """What a device leaves undone goes to the others. Also returns the clips that none could render."""
    shape, reports = choose_shape(batch, code, devices), [DeviceReport(device) for device in devices]
    order = sorted(range(len(batch.lengths)), key=lambda number: -batch.lengths[number])
    parts = [order[start : start + shape.clips] for start in range(0, len(order), shape.clips)]
    while parts and (working := [report for report in reports if not report.failure]):
        parts = _render_parts(batch, code, shape, working, parts)
    return reports, sorted(number for part in parts for number in part)
