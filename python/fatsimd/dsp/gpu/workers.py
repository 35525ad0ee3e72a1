"""A worker: one queue of a device, with the buffers to render some clips, a span of frames at a time."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fatsimd.dsp import ir
from fatsimd.dsp.gpu.emitter import Code, Launch
from fatsimd.dsp.ir import Floats
from fatsimd.gpu.calibration import WARP, tuned_group_size
from fatsimd.gpu.device import Device
from fatsimd.gpu.errors import DeviceMemoryError

_GROUP_SIZES = 32, 64, 128, 256, 512, 1024


def source_for(device: Device, code: Code) -> str:
    return f"#define ONE_ITEM\n{code.source}" if device.traits.is_cpu else code.source


def group_sizes(device: Device, code: Code) -> list[int]:
    """The work-group sizes to try. The first is the default: as many items as a recurrence has lanes."""
    if device.traits.is_cpu:
        return [1]
    serial = [p.lanes for stage in code.stages for p in stage.loop.phases() if p.kind == "serial"]
    default = min(max(ir.next_pow2(max(serial, default=128)), WARP), 256)
    most = min(map(device.largest_group, device.compile(code.source).values()))
    return list(dict.fromkeys(min(size, most) for size in (default, *_GROUP_SIZES)))


def kernel_records(device: Device, calls: Mapping[str, int], reason: str) -> list[dict[str, Any]]:
    """As a receipt lists them."""
    return [
        {
            "op": f"dsp_{name}",
            "requested": f"dsp_{name}.{device.api}",
            "effective": f"dsp_{name}.{device.label}",
            "isa": device.api,
            "reason": reason,
            "calls": count,
        }
        for name, count in calls.items()
    ]


class Worker:
    def __init__(self, device: Device, code: Code, clips: int, frames: int) -> None:
        if code.floats >= 1 << 31:
            raise DeviceMemoryError(f"on {device} a clip's delays must fit in 8 GiB; shorten them")
        graph = code.flow.graph
        self.device, self.code, self.clips, self.frames = device, code, clips, frames
        self.group_size = group_sizes(device, code)[0]
        self.calls = collections.Counter[str]()
        self._kernels, self._queue = device.compile(source_for(device, code)), device.queue()
        self._channels = graph.channels, graph.output_channels
        self._pinned = [device.pinned(4 * clips * frames * n).view(np.float32) for n in self._channels]
        self._in, self._out = (device.buffer(array.nbytes) for array in self._pinned)
        self._memory, self._faulty = device.buffer(4 * clips * code.floats), device.buffer(4)
        self._parameters = device.buffer(4 * (frames if code.flow.moving else clips) * code.parameters)
        self._tables = self._queue.upload(code.words), self._queue.upload(code.table)

    def _launch(self, launches: list[Launch], clips: int, first: int, frames: int) -> None:
        buffers = self._memory, *self._tables, self._parameters, self._in, self._out, self._faulty
        for launch in launches:
            if slices := launch.slices(first, frames):
                numbers = map(np.uint32, (first % (1 << 32), frames, slices, launch.setting))
                kernel = self._kernels[launch.kernel]
                self._queue.launch(kernel, clips * slices, self.group_size, *buffers, *numbers)
                self.calls[launch.kernel] += 1

    def set(self, parameters: Floats) -> None:
        """A row of values for each clip or, in a stream, for each of the next frames."""
        self._queue.write(self._parameters, parameters)

    def begin(self, parameters: Floats) -> None:
        """Starts new clips, each with a row of values."""
        self._queue.zero(self._memory)
        self._queue.zero(self._faulty)
        self.set(parameters)
        self._launch(self.code.setup, len(parameters), 0, 1)

    def staging(self, clips: int, frames: int) -> tuple[Floats, Floats]:
        """The pinned input and output, as [clips, frames, channels]."""
        source, result = (
            array[: clips * frames * n].reshape(clips, frames, n)
            for array, n in zip(self._pinned, self._channels, strict=True)
        )
        return source, result

    def advance(self, clips: int, first: int, frames: int) -> None:
        """Renders the staged input into the staged output. Unless `first` is a multiple of TICK, the frames
        must not cross the next multiple."""
        source, result = self.staging(clips, frames)
        self._queue.write(self._in, source)
        self._launch(self.code.launches, clips, first, frames)
        self._queue.read(result, self._out)
        self._queue.finish()

    def compute(self, frames: int) -> None:
        """For timing: runs the kernels on the input that the device already holds, with no transfer."""
        for first in range(0, frames, self.frames):
            self._launch(self.code.launches, self.clips, first, min(self.frames, frames - first))
        self._queue.finish()

    def met_faults(self) -> bool:
        """Whether an input or output sample was NaN or infinite."""
        return bool(self._queue.download(self._faulty, (), np.uint32))

    def tune(self, parameters: Floats) -> None:
        def run(size: int) -> None:
            self.group_size = size
            self.compute(self.frames)

        self.begin(parameters)
        self._queue.zero(self._in)
        work = f"{self.clips.bit_length()} {self.frames.bit_length()} {self.code.source}"
        self.group_size = tuned_group_size(self.device, work, group_sizes(self.device, self.code), run)
        self._queue.finish()
        self.calls.clear()
