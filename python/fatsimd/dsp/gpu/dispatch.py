"""Spreads a batch over devices. Each device has several stations, and each station a thread, so that some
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
from fatsimd.dsp.gpu.pipelines import Station, kernel_records
from fatsimd.dsp.ir import Floats
from fatsimd.dsp.runtime.clips import Job, blocks
from fatsimd.gpu.device import Device, DeviceError

STATIONS = 4  # of a device
TUNED_FROM = 1 << 25  # frames; a smaller batch is over before tuning would be
_PINNED = 32 << 20  # bytes, for a station's input and for its output


class Shape(NamedTuple):
    """Of one transfer."""

    clips: int
    frames: int


@dataclass
class Account:
    """What a device did."""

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


def choose_shape(job: Job, code: Code, devices: Sequence[Device]) -> Shape:
    """A part for every station, as far as half of a device's memory and the pinned buffers allow."""
    graph = code.flow.graph
    frame = 4 * max(graph.channels, graph.output_channels)
    room = min(min(each.traits.memory // (2 * STATIONS), each.traits.largest_buffer) for each in devices)
    clips = -(-len(job.lengths) // (STATIONS * len(devices)))
    clips = max(1, min(clips, (room - 2 * _PINNED) // max(4 * code.floats, 1), _PINNED // (frame * ir.TICK)))
    frames = min(code.span, max(job.lengths) + ir.TICK - 1, _PINNED // (frame * clips))
    return Shape(clips, max(frames // ir.TICK, 1) * ir.TICK)


def parameter_rows(job: Job, numbers: Sequence[int]) -> Floats:
    columns = [np.empty((len(numbers), 0), np.float32)]
    for name, parameter in job.plan.graph.parameters.items():
        default = np.array(parameter.default, np.float32)
        values = np.array([job.params[number].get(name, default) for number in numbers])
        columns.append(np.where(values == default, default, values))  # to a stream, -0 for 0 is no change
    return np.concatenate(columns, axis=1)


def _render_part(job: Job, station: Station, part: Sequence[int], stop: threading.Event) -> int:
    """The part's longest clips come first. Returns the bytes that it moved."""
    station.begin(parameter_rows(job, part))
    moved, longest = 0, job.lengths[part[0]]
    for first in range(0, longest, station.frames):
        if stop.is_set():
            break
        while job.lengths[part[-1]] <= first:
            part = part[:-1]
        frames = min(station.frames, longest - first)
        source, result = station.staging(len(part), frames)
        for rows, clips in blocks(job.inputs, part) if source.size else ():
            piece = clips[:, first : first + frames]
            source[rows, : piece.shape[1]] = piece
            source[rows, piece.shape[1] :] = 0
        station.advance(len(part), first, frames)
        for rows, clips in blocks(job.outputs, part):
            piece = clips[:, first : first + frames]
            piece[:] = result[rows, : piece.shape[1]]
        moved += source.nbytes + result.nbytes
    return moved


def _round(
    job: Job, code: Code, shape: Shape, accounts: list[Account], parts: list[list[int]]
) -> list[list[int]]:
    """Returns the parts that were left when their devices failed."""
    crew = (accounts * STATIONS)[: len(parts)]
    waiting, left = collections.deque(parts[len(crew) :]), list[list[int]]()
    stop, counting = threading.Event(), threading.Lock()
    tuning = {account.device: threading.Lock() for account in accounts}

    def work(account: Account, part: list[int]) -> None:
        try:
            with tuning[account.device]:  # the others wait, or they would disturb the timing
                station = Station(account.device, code, *shape)
                if not account.group_size and sum(job.lengths) >= TUNED_FROM:
                    station.tune(parameter_rows(job, part[:1] * shape.clips))
                station.group_size = account.group_size = account.group_size or station.group_size
            while part and not stop.is_set():
                moved, faulty = _render_part(job, station, part, stop), station.met_faults()
                with counting:
                    account.clips, account.nbytes = account.clips + len(part), account.nbytes + moved
                    account.faulty += part if faulty else []
                    account.calls += station.calls
                    station.calls.clear()
                    part = waiting.popleft() if waiting else []
        except DeviceError as error:
            account.failure = account.failure or error
            left.append(part)

    with ThreadPoolExecutor(len(crew), "fatsimd-gpu") as pool:
        try:
            list(pool.map(work, crew, parts))
        finally:
            stop.set()  # after Ctrl-C
    return [*left, *waiting]


def run(job: Job, code: Code, devices: Sequence[Device]) -> tuple[list[Account], list[int]]:
    """What a device leaves undone goes to the others. Also returns the clips that none could render."""
    shape, accounts = choose_shape(job, code, devices), [Account(device) for device in devices]
    order = sorted(range(len(job.lengths)), key=lambda number: -job.lengths[number])
    parts = [order[start : start + shape.clips] for start in range(0, len(order), shape.clips)]
    while parts and (sound := [account for account in accounts if not account.failure]):
        parts = _round(job, code, shape, sound, parts)
    return accounts, sorted(number for part in parts for number in part)
