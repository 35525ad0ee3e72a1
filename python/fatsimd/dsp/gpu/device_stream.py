"""A stream on a device. Each block waits for a round trip, so it suits long blocks only."""

from dataclasses import replace
from typing import Any

import numpy as np

from fatsimd._errors import UnsupportedError
from fatsimd._native import streams
from fatsimd.core.receipt import Spent
from fatsimd.dsp import ir
from fatsimd.dsp.driver import executables
from fatsimd.dsp.gpu import emitter, offload
from fatsimd.dsp.gpu.dataflow import make_flow
from fatsimd.dsp.gpu.pipelines import Station, kernel_records
from fatsimd.dsp.ir import Floats, Graph
from fatsimd.dsp.passes.options import Options
from fatsimd.dsp.runtime.streams import Stream

_SPAN = 1 << 13


def _controls(graph: Graph) -> Graph:
    """A generator whose channels are the lanes of all parameters."""
    builder = ir.Builder()
    made = [
        builder.add("param", lanes=len(p.default), attr=(name, 0)) for name, p in graph.parameters.items()
    ]
    lanes = [(index, lane) for index in made for lane in range(builder.nodes[index].lanes)]
    if len(lanes) > ir.MOST_LANES:
        raise UnsupportedError(f"a stream on a GPU takes {ir.MOST_LANES} lanes of parameters; use render")
    output = builder.gather(lanes) if lanes else builder.constant(0, 1)
    return builder.finish(replace(graph, channels=0, latency=0), [output])


class _OnDevice(streams.Stream):
    """The library's stream only moves the parameters, so that their ramps have one definition."""

    clock: int

    def __init__(self, plan: executables.Executable, api: str) -> None:
        device = offload.insisted_devices(plan, api)[0]
        image = executables.build(_controls(plan.graph), Options(isa=plan.options.isa)).image
        super().__init__(image.words, image.constants, (), None, 1)
        code = emitter.emit(make_flow(plan.graph, plan.options, moving=True), _SPAN)
        self.station = Station(device, code, 1, code.span)
        self._controls = np.empty((code.span, max(code.parameters, 1)), np.float32)
        self.reset(False)

    def process(self, block: Floats | None, out: Floats) -> None:
        faults, done = list(self.faults), 0
        while done < len(out):
            frames = min(len(out) - done, -self.clock % ir.TICK or self.station.frames)
            source, result = self.station.staging(1, frames)
            if block is not None:
                source[0] = block[done : done + frames].reshape(frames, -1)
            super().process(None, self._controls[:frames])
            self.station.set(self._controls[:frames, : self.station.code.parameters])
            self.station.advance(1, self.clock, frames)
            out.reshape(len(out), -1)[done : done + frames] = result[0]
            faults = [
                n + np.count_nonzero(~np.isfinite(a)) for n, a in zip(faults, (source, result), strict=True)
            ]
            done, self.clock = done + frames, self.clock + frames
        self.faults[:] = faults

    def reset(self, timed: int) -> None:
        super().reset(timed)
        self.clock = 0
        self.station.calls.clear()
        self.station.begin(np.empty((1, 0), np.float32))


class DeviceStream(Stream):
    def __init__(self, plan: executables.Executable, api: str) -> None:
        super().__init__(plan, 1, False)
        self._idle = super().receipt
        self._native = self._on_device = _OnDevice(plan, api)

    @property
    def receipt(self) -> dict[str, Any]:
        station, spent = self._on_device.station, Spent.now().since(self._started)
        return self._idle | {
            "backend": station.device.api,
            "batch": self._on_device.clock,
            "kernels": kernel_records(station.device, station.calls, "requested"),
            "wall_seconds": spent.wall,
            "cpu_seconds": spent.cpu,
            "faults": self.faults._asdict(),
            "steps": [],
        }
