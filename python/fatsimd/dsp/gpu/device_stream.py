"""A stream on a device. Each block waits for a round trip, so it suits long blocks only."""

from dataclasses import replace
from typing import Any

import numpy as np

from fatsimd._errors import UnsupportedError
from fatsimd._native import streams
from fatsimd.core.receipt import Elapsed
from fatsimd.dsp import ir
from fatsimd.dsp.driver import executables
from fatsimd.dsp.gpu import emitter, offload
from fatsimd.dsp.gpu.dataflow import make_dataflow
from fatsimd.dsp.gpu.workers import Worker, kernel_records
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


class _DeviceRunner(streams.Stream):
    """Renders on a device. The library's stream that it extends only computes the parameters' ramps, so that
    those have one definition."""

    clock: int

    def __init__(self, executable: executables.Executable, api: str) -> None:
        device = offload.requested_devices(executable, api)[0]
        image = executables.build(_controls(executable.graph), Options(isa=executable.options.isa)).image
        super().__init__(image.words, image.constants, (), None, 1)
        code = emitter.emit(make_dataflow(executable.graph, executable.options, moving=True), _SPAN)
        self.worker = Worker(device, code, 1, code.span)
        self._controls = np.empty((code.span, max(code.parameters, 1)), np.float32)
        self.reset(False)

    def process(self, block: Floats | None, out: Floats) -> None:
        faults, done = list(self.faults), 0
        while done < len(out):
            to_next_tick = -self.clock % ir.TICK
            frames = min(len(out) - done, to_next_tick or self.worker.frames)
            source, result = self.worker.staging(1, frames)
            if block is not None:
                source[0] = block[done : done + frames].reshape(frames, -1)
            super().process(None, self._controls[:frames])
            self.worker.set(self._controls[:frames, : self.worker.code.parameters])
            self.worker.advance(1, self.clock, frames)
            out.reshape(len(out), -1)[done : done + frames] = result[0]
            for side, audio in enumerate((source, result)):
                faults[side] += np.count_nonzero(~np.isfinite(audio))
            done, self.clock = done + frames, self.clock + frames
        self.faults[:] = faults

    def reset(self, timed: int) -> None:
        super().reset(timed)
        self.clock = 0
        self.worker.calls.clear()
        self.worker.begin(np.empty((1, 0), np.float32))


class DeviceStream(Stream):
    def __init__(self, executable: executables.Executable, api: str) -> None:
        super().__init__(executable, 1, False)
        self._idle = super().receipt
        self._native = self._runner = _DeviceRunner(executable, api)

    @property
    def receipt(self) -> dict[str, Any]:
        worker, elapsed = self._runner.worker, Elapsed.now().since(self._started)
        return self._idle | {
            "backend": worker.device.api,
            "batch": self._runner.clock,
            "kernels": kernel_records(worker.device, worker.calls, "requested"),
            "wall_seconds": elapsed.wall,
            "cpu_seconds": elapsed.cpu,
            "faults": self.faults._asdict(),
            "steps": [],
        }
