"""Audio programs on devices, against the default back end."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fatsimd import dsp
from fatsimd.core.machine import require_memory
from fatsimd.devtools.examples import channel_strip, convolution, filter_bank, reverb, synthesizer
from fatsimd.devtools.gpu.programs import PROGRAMS
from fatsimd.devtools.gpu.results import Check, Figure, Size, speedup
from fatsimd.dsp.gpu import dispatch, offload
from fatsimd.dsp.gpu.workers import Worker
from fatsimd.dsp.ir import Floats
from fatsimd.dsp.runtime.clips import ClipBatch, make_batch
from fatsimd.gpu.device import Device

REVERB_TARGET = 50
EFFECTS: dict[str, Callable[..., dsp.Signal]] = {
    **{each.__name__: each for each in PROGRAMS},
    **{
        each.__name__.rpartition(".")[2]: each.effect
        for each in (reverb, channel_strip, filter_bank, synthesizer, convolution)
    },
}

_VERIFIED = {"small": (3, 9000), "full": (70, 20_000)}  # clips, and the frames of the longest
_REVERBS = {"small": (64, 12_000), "full": (4096, 24_000)}
_CONVOLVED = {"small": 48_000, "full": 60 * 48_000}


def _labels(devices: list[Device]) -> str:
    return ", ".join(device.label for device in devices)


def _noise(*shape: int) -> Floats:
    audio = np.random.default_rng(0).random(shape, np.float32)
    audio -= 0.5
    return audio


def _rendered(batch: ClipBatch, devices: list[Device]) -> list[Floats]:
    outcome = offload.render_on(batch, devices)
    for failure in filter(None, (report.failure for report in outcome.reports)):
        raise failure
    return [out[batch.executable.graph.latency :] for out in batch.outputs]


def _difference(got: list[Floats], expected: Any) -> str | None:
    for number, (candidate, baseline) in enumerate(zip(got, expected, strict=True)):
        baseline = baseline.reshape(candidate.shape)
        for frame, channel in np.argwhere(candidate.view(np.uint32) != baseline.view(np.uint32))[:1]:
            found, wanted = float(candidate[frame, channel]), float(baseline[frame, channel])
            return f"clip {number}, frame {frame}, channel {channel} is {found!r} and not {wanted!r}"
    return None


def check_effect(name: str, devices: list[Device], size: Size) -> Check:
    """On clips of unequal length, each with its own parameters, and one with awkward samples."""
    program, (count, frames) = dsp.compile(EFFECTS[name], backend="vm"), _VERIFIED[size]
    executable = program._executable(2 if program.channels else 0)
    graph = executable.graph
    clips = [_noise(frames - number * (frames // count), graph.channels) for number in range(count)]
    clips[0][100:108] = np.array([np.nan, 0, np.inf, -0.0, 1e-42, 1e-30, 1e30, -4])[:, None]
    params = [
        {
            name: np.clip(np.multiply(p.default, 1 - number / 128), p.low, p.high)
            for name, p in graph.parameters.items()
        }
        for number in range(count)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        expected = program.render_batch(
            clips if program.channels else map(len, clips), tail=300, params=params
        )
    got = _rendered(make_batch(executable, clips, 300, params), devices)
    return Check(f"dsp: {name}", _labels(devices), _difference(got, expected.audio))


def verify(devices: list[Device], size: Size) -> Iterator[Check]:
    for device in devices:
        yield from (check_effect(name, [device], size) for name in EFFECTS)
    if len(devices) > 1:
        yield check_effect("reverb", devices, size)


def _compare(
    name: str, effect: Any, clips: Floats, devices: list[Device], size: Size, target: float | None
) -> Iterator[Check | Figure]:
    """From an array to a new array, with every copy and transfer."""
    program, results = dsp.compile(effect, channels=2, backend="vm"), dict[str, Any]()

    def candidate() -> None:
        results["candidate"] = _rendered(make_batch(program._executable(2), clips, 0, None), devices)

    def baseline() -> None:
        results["baseline"] = program.render_batch(clips, threads=1).audio

    yield Figure(name, _labels(devices), "one CPU core", speedup(candidate, baseline, size), target)
    yield Check(name, _labels(devices), _difference(results["candidate"], results["baseline"]))


def _compare_kernels(name: str, clips: Floats, device: Device, size: Size) -> Figure:
    """Shows how much of the time the transfers and the host's copies take."""
    program = dsp.compile(reverb.effect, channels=2, backend="vm")
    batch = make_batch(program._executable(2), clips, 0, None)
    code = offload.code_for(batch.executable, batch.lengths)
    worker = Worker(device, code, len(clips), 1024)
    worker.tune(dispatch.parameter_rows(batch, range(len(clips))))
    worker.staging(len(clips), worker.frames)[0][:] = clips[:, : worker.frames]
    worker.advance(len(clips), 0, worker.frames)
    ratio = speedup(
        lambda: worker.compute(clips.shape[1]), lambda: program.render_batch(clips, threads=1), size
    )
    return Figure(f"{name}, kernels only", device.label, "one CPU core", ratio)


def bench(devices: list[Device], size: Size) -> Iterator[Check | Figure]:
    count, frames = _REVERBS[size]
    require_memory("the batch of reverbs", 4 * 8 * count * frames)
    name, clips = f"dsp: {count:,} reverbs", _noise(count, frames, 2)
    yield from _compare(name, reverb.effect, clips, devices, size, REVERB_TARGET)
    yield _compare_kernels(name, clips, devices[0], size)
    name = f"dsp: {_CONVOLVED[size] // 48_000} s convolved with 2 s"
    yield from _compare(name, convolution.effect, _noise(1, _CONVOLVED[size], 2), devices[:1], size, None)
