"""The seconds that a batch would take on devices, from their calibration. It never changes a result."""

from collections.abc import Sequence
from typing import NamedTuple

from fatsimd.dsp.gpu.dispatch import STATIONS, choose_shape
from fatsimd.dsp.gpu.emitter import Code
from fatsimd.dsp.gpu.pipelines import source_for
from fatsimd.dsp.gpu.stages import Phase, Walk
from fatsimd.dsp.ir import Node
from fatsimd.dsp.runtime.clips import Job
from fatsimd.gpu.calibration import STEP, WARP, speeds
from fatsimd.gpu.device import Device

_GROUP = 128  # items, as tuning would find where there is work for them
_COMPILING = 0.5, 0.002  # seconds, and more for each node: a guess, since a driver may have it cached


class Forecast(NamedTuple):
    """Seconds. Transfers overlap the kernels, which are bound by their throughput or by their latency."""

    setup: float  # compiling and launching
    transfer: float
    throughput: float  # if the batch kept the whole device busy
    latency: float  # of the longest clip, which one group walks through

    @property
    def seconds(self) -> float:
        return self.setup + max(self.transfer, self.throughput, self.latency)

    @property
    def bound(self) -> str:
        return self._fields[self.index(max(self))]


def _steps(nodes: Sequence[Node], node: Node) -> float:
    """For one lane of one frame."""
    if node.op == "partitions":
        n, taps = node.attr
        return float(len(taps) / n + n.bit_length())
    return (
        2 * len(node.attr) if node.op == "fir" else nodes[node.args[0]].lanes if node.op == "sum" else 1
    ) / STEP


def _load(nodes: Sequence[Node], step: Phase | Walk, tile: int) -> tuple[float, float]:
    """For each frame: the steps of all items, and those that follow one another."""
    if isinstance(step, Walk):
        loads = [_load(nodes, each, step.tile) for steps in step.rounds for each in steps]
        return sum(work for work, _ in loads), sum(path for _, path in loads)
    steps = 1 + sum(_steps(nodes, nodes[index]) for index in step.nodes)
    frames = 1 if step.kind == "serial" else tile  # that run side by side
    items = step.lanes * frames
    return steps * max(items, WARP) / frames, steps * -(-items // _GROUP) / frames


def forecast(job: Job, code: Code, devices: Sequence[Device]) -> Forecast:
    """They get equal shares, so the slowest counts."""
    graph, work, path = code.flow.graph, 0.0, 0.0
    for stage in code.stages[1:]:
        more_work, more_path = _load(graph.nodes, stage.walk, stage.walk.tile)
        work += more_work + sum(_steps(graph.nodes, graph.nodes[index]) for index in stage.convolutions)
        path += 0 if stage.sliced else more_path
    shape, used = choose_shape(job, code, devices), min(len(devices), len(job.lengths))
    frames, longest = sum(job.lengths) / used, max(job.lengths)
    transfers = frames / (shape.clips * shape.frames)
    turns = -(-len(job.lengths) // (shape.clips * STATIONS * used))
    side_by_side = min(2, len(job.lengths))  # one way each
    forecasts = []
    for device in devices[:used]:
        launch, byte, latency, throughput = speeds(device)
        compiling = (
            0
            if device.has_compiled(source_for(device, code))
            else _COMPILING[0] + _COMPILING[1] * len(code.flow.edges)
        )
        forecasts.append(
            Forecast(
                setup=compiling + launch * transfers * (len(code.launches) + 2),
                transfer=byte * frames * 4 * (graph.channels + graph.output_channels) / side_by_side,
                throughput=throughput * frames * work,
                latency=latency * longest * path * turns,
            )
        )
    return max(forecasts, key=lambda each: each.seconds)


def best_devices(job: Job, code: Code, devices: Sequence[Device]) -> tuple[list[Device], Forecast]:
    """The fastest few: a slow one would hold the others up."""
    ranked = sorted(devices, key=lambda device: forecast(job, code, [device]).seconds)
    choices = [(ranked[:count], forecast(job, code, ranked[:count])) for count in range(1, len(ranked) + 1)]
    return min(choices, key=lambda choice: choice[1].seconds)
