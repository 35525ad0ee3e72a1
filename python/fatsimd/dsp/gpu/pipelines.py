"""One queue of a device, with the memory to take some clips through a program, a span at a time."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fatsimd.dsp import ir
from fatsimd.dsp.gpu.emitter import Code, Launch
from fatsimd.dsp.ir import Floats
from fatsimd.gpu.calibration import WARP, tuned_group_size
from fatsimd.gpu.device import Device, DeviceMemoryError

_GROUP_SIZES = 32, 64, 128, 256, 512, 1024


def source_for(device: Device, code: Code) -> str:
    return f"#define ONE_ITEM\n{code.source}" if device.traits.is_cpu else code.source


def group_sizes(device: Device, code: Code) -> list[int]:
    """Those that its kernels allow. The first is the default: a recurrence keeps only its lanes busy."""
    if device.traits.is_cpu:
        return [1]
    serial = [p.lanes for stage in code.stages for p in stage.walk.phases() if p.kind == "serial"]
    default = min(max(ir.padded(max(serial, default=128)), WARP), 256)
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


class Station:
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
        self._tables = device.upload(code.words), device.upload(code.table)

    def _launch(self, launches: list[Launch], clips: int, first: int, frames: int) -> None:
        buffers = self._memory, *self._tables, self._parameters, self._in, self._out, self._faulty
        for launch in launches:
            if slices := launch.slices(first, frames):
                numbers = map(np.uint32, (first % (1 << 32), frames, slices, launch.setting))
                kernel = self._kernels[launch.kernel]
                self._queue.launch(kernel, clips * slices, self.group_size, *buffers, *numbers)
                self.calls[launch.kernel] += 1

    def set(self, parameters: Floats) -> None:
        """A row for each clip or, if they move, for each of the next frames."""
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
        """From the staged input to the staged output. Frames that start within a tick must end in it."""
        source, result = self.staging(clips, frames)
        self._queue.write(self._in, source)
        self._launch(self.code.launches, clips, first, frames)
        self._queue.read(result, self._out)
        self._queue.finish()

    def compute(self, frames: int) -> None:
        """For timing: the most clips, on the input that the device holds over and over, with no transfer."""
        for first in range(0, frames, self.frames):
            self._launch(self.code.launches, self.clips, first, min(self.frames, frames - first))
        self._queue.finish()

    def met_faults(self) -> bool:
        """Whether a sample that came or went was NaN or infinite."""
        flag = np.empty(1, np.uint32)
        self._queue.read(flag, self._faulty)
        self._queue.finish()
        return bool(flag[0])

    def tune(self, parameters: Floats) -> int:
        def run(size: int) -> None:
            self.group_size = size
            self.compute(self.frames)

        self.begin(parameters)
        self._queue.zero(self._in)
        work = f"{self.clips.bit_length()} {self.frames.bit_length()} {self.code.source}"
        self.group_size = tuned_group_size(self.device, work, group_sizes(self.device, self.code), run)
        self._queue.finish()
        self.calls.clear()
        return self.group_size
