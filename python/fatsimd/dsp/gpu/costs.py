"""The cost model: how long a batch would take on the CPU and on devices. It never changes a result."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fatsimd.dsp.gpu.dispatch import WORKERS, choose_shape
from fatsimd.dsp.gpu.emitter import Code
from fatsimd.dsp.gpu.stages import Phase, TileLoop
from fatsimd.dsp.gpu.workers import source_for
from fatsimd.dsp.ir import Node
from fatsimd.dsp.runtime.clips import ClipBatch
from fatsimd.dsp.runtime.streams import Stream
from fatsimd.gpu.calibration import STEP, WARP, best_seconds, speeds
from fatsimd.gpu.device import Device

_PROBE = 8192  # frames
_GROUP = 128  # the work-group size that tuning is assumed to choose
_COMPILING = 0.5, 0.002  # seconds, and more for each node: a guess, since a driver may have it cached


class Forecast(NamedTuple):
    """Seconds. Transfers overlap the kernels, which are bound by their throughput or by their latency."""

    setup: float  # compiling and launching
    transfer: float
    throughput: float  # if the batch kept the whole device busy
    latency: float  # of the longest clip, which one work-group renders from start to end

    @property
    def seconds(self) -> float:
        return self.setup + max(self.transfer, self.throughput, self.latency)

    @property
    def bound(self) -> str:
        return self._fields[self.index(max(self))]


def cpu_seconds(batch: ClipBatch, threads: int) -> float:
    """Extrapolated from timing the program itself on a little silence."""
    stream, lengths = Stream(batch.executable, max(threads // len(batch.lengths), 1), False), batch.lengths
    block = np.zeros((_PROBE, stream.channels), np.float32) if stream.channels else _PROBE
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        seconds = best_seconds(lambda: stream.process(block), repeats=2)
    return seconds / _PROBE * max(sum(lengths) / min(threads, len(lengths)), max(lengths))


def _steps(nodes: Sequence[Node], node: Node) -> float:
    """The work for one lane of one frame, in steps of the calibration kernel."""
    if node.op == "partitions":
        n, taps = node.attr
        return float(len(taps) / n + n.bit_length())
    if node.op == "fir":
        return 2 * len(node.attr) / STEP
    return (nodes[node.args[0]].lanes if node.op == "sum" else 1) / STEP


def _load(nodes: Sequence[Node], step: Phase | TileLoop, tile: int) -> tuple[float, float]:
    """For each frame: the steps of all work-items together, and those on the critical path."""
    if isinstance(step, TileLoop):
        loads = [_load(nodes, each, step.tile) for steps in step.rounds for each in steps]
        return sum(work for work, _ in loads), sum(path for _, path in loads)
    steps = 1 + sum(_steps(nodes, nodes[index]) for index in step.nodes)
    frames = 1 if step.kind == "serial" else tile  # that run side by side
    items = step.lanes * frames
    return steps * max(items, WARP) / frames, steps * -(-items // _GROUP) / frames


def forecast(batch: ClipBatch, code: Code, devices: Sequence[Device]) -> Forecast:
    """The devices get equal shares, so the slowest one decides."""
    graph, work, path = code.flow.graph, 0.0, 0.0
    for stage in code.stages[1:]:
        more_work, more_path = _load(graph.nodes, stage.loop, stage.loop.tile)
        work += more_work + sum(_steps(graph.nodes, graph.nodes[index]) for index in stage.convolutions)
        path += 0 if stage.sliced else more_path
    shape, used = choose_shape(batch, code, devices), min(len(devices), len(batch.lengths))
    frames, longest = sum(batch.lengths) / used, max(batch.lengths)
    transfers = frames / (shape.clips * shape.frames)
    turns = -(-len(batch.lengths) // (shape.clips * WORKERS * used))
    side_by_side = min(2, len(batch.lengths))  # an upload and a download can overlap
    forecasts = []
    for device in devices[:used]:
        launch, byte, latency, throughput = speeds(device)
        compiled = device.has_compiled(source_for(device, code))
        compiling = 0 if compiled else _COMPILING[0] + _COMPILING[1] * len(code.flow.edges)
        forecasts.append(
            Forecast(
                setup=compiling + launch * transfers * (len(code.launches) + 2),
                transfer=byte * frames * 4 * (graph.channels + graph.output_channels) / side_by_side,
                throughput=throughput * frames * work,
                latency=latency * longest * path * turns,
            )
        )
    return max(forecasts, key=lambda each: each.seconds)


def best_devices(batch: ClipBatch, code: Code, devices: Sequence[Device]) -> tuple[list[Device], Forecast]:
    """The best subset of the devices: a slow one would hold the others up."""
    ranked = sorted(devices, key=lambda device: forecast(batch, code, [device]).seconds)
    choices = [(ranked[:count], forecast(batch, code, ranked[:count])) for count in range(1, len(ranked) + 1)]
    return min(choices, key=lambda choice: choice[1].seconds)
