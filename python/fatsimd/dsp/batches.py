"""Renders many clips at once: on the CPU's threads, on GPUs, or on both when a device fails."""

import collections
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fatsimd import _native
from fatsimd.core.receipt import Spent
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.ir import Floats
from fatsimd.dsp.runtime.clips import Clips, Job, make_job
from fatsimd.dsp.runtime.streams import Stream

if TYPE_CHECKING:
    from fatsimd.dsp.gpu.offload import Outcome

GPU_BACKENDS = "opencl", "cuda"
WORTH_ASKING = 3e9  # cycles, or about a second. Starting a driver and compiling can take as long
_PROBE = 8192  # frames
_FRAMES_PER_CALL = 1 << 20  # between looks at whether to stop


@dataclass(frozen=True)
class Batch:
    audio: Any  # an array if the clips were one, else a list
    receipt: dict[str, Any]


def may_offload(plan: Executable, backend: str, frames: int) -> bool:
    """For a thread's share of the frames. If not, nothing of the GPU back ends is even imported."""
    return frames * plan.cycles > WORTH_ASKING if backend == "auto" else backend in GPU_BACKENDS


def _render_clip(job: Job, number: int, stream: Stream, stop: threading.Event) -> None:
    stream.set(**job.params[number])
    source, out = job.inputs[number], job.outputs[number]
    silence = np.zeros((len(out) - len(source), stream.channels), np.float32)
    for audio, result in (source, out[: len(source)]), (silence, out[len(source) :]):
        for start in range(0, len(audio), _FRAMES_PER_CALL):
            block, to = audio[start : start + _FRAMES_PER_CALL], result[start : start + _FRAMES_PER_CALL]
            if stop.is_set():
                return
            if stream.channels:
                stream.process(block, to)
            else:
                stream.process(len(block), to[:, 0] if stream.output_channels == 1 else to)


def _on_cpu(job: Job, numbers: Sequence[int], threads: int) -> dict[str, Any]:
    """Threads take clips, and those that are left over share each clip. Returns the longest clip's
    receipt: one for every clip would cost more than a short clip does."""
    longest_first = sorted(numbers, key=job.lengths.__getitem__, reverse=True)
    waiting, stop = collections.deque(longest_first[1:]), threading.Event()
    workers = max(min(threads, len(numbers)), 1)

    def work(stream: Stream) -> None:
        while not stop.is_set():
            try:
                number = waiting.popleft()
            except IndexError:
                return
            stream.reset()
            _render_clip(job, number, stream, stop)

    own, *others = (Stream(job.plan, threads // workers, False) for _ in range(workers))
    with ThreadPoolExecutor(workers, "fatsimd-batch") as pool:
        try:
            helpers = pool.map(work, others)
            if numbers:
                _render_clip(job, longest_first[0], own, stop)
            receipt = own.receipt
            work(own)
            list(helpers)
        finally:
            stop.set()  # after Ctrl-C
    return receipt


def _cpu_seconds(job: Job, threads: int) -> float:
    """Times the program itself on a little silence."""
    stream = Stream(job.plan, max(threads // len(job.lengths), 1), False)
    block = np.zeros((_PROBE, stream.channels), np.float32) if stream.channels else _PROBE
    timings = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        for _ in range(3):
            start = time.perf_counter()
            stream.process(block)
            timings.append(time.perf_counter() - start)
    return min(timings) / _PROBE * max(sum(job.lengths) / min(threads, len(job.lengths)), max(job.lengths))


def _warn_of_faults(job: Job, numbers: list[int]) -> None:
    inputs, outputs = (
        sum(np.count_nonzero(~np.isfinite(clips[number])) for number in numbers)
        for clips in (job.inputs, job.outputs)
    )
    if inputs or outputs:
        message = f"{inputs} input and {outputs} output samples were NaN or infinite"
        warnings.warn(f"{message}. Feedback loops were cleared of them", RuntimeWarning, stacklevel=4)


def _offloaded(job: Job, backend: str, threads: int) -> "Outcome | None":
    frames = sum(job.lengths)
    if not (frames and may_offload(job.plan, backend, frames // min(threads, len(job.lengths)))):
        return None
    from fatsimd.dsp.gpu import offload

    if backend in GPU_BACKENDS:
        return offload.insist(job, offload.insisted_devices(job.plan, backend))
    return offload.consider(job, lambda: _cpu_seconds(job, threads))


def render_batch(
    plan: Executable, backend: str, inputs: Clips, flat: list[bool], tail: int, params: Any, threads: int
) -> Batch:
    started, job = Spent.now(), make_job(plan, inputs, tail, params)
    threads = threads or _native.info()["threads"]
    outcome = _offloaded(job, backend, threads)
    left = outcome.left if outcome else range(len(inputs))
    receipt = _on_cpu(job, left, threads)
    accounts = outcome.accounts if outcome else []
    _warn_of_faults(job, [number for account in accounts for number in account.faulty])
    if outcome:
        why = {"reason": outcome.reason, "note": outcome.note, **outcome.facts}
    elif backend == "auto":
        why = {"reason": "too_small", "note": "the CPU is done before a device could be started"}
    else:
        why = {"reason": "requested", "note": f'backend="{backend}"'}
    spent = Spent.now().since(started)
    del receipt["steps"], receipt["faults"]
    receipt |= {
        "backend": next((account.device.api for account in accounts if account.clips), receipt["backend"]),
        "threads": threads,
        "batch": len(inputs),
        "kernels": receipt["kernels"]
        + [kernel for account in accounts for kernel in account.kernels(why["reason"])],
        "wall_seconds": spent.wall,
        "cpu_seconds": spent.cpu,
        "offload": why | {"cpu_clips": len(left), "devices": [account.record() for account in accounts]},
    }
    late, mono = plan.graph.latency, plan.graph.output_channels == 1
    if isinstance(job.outputs, np.ndarray):
        return Batch(job.outputs[:, late:, 0] if mono and all(flat) else job.outputs[:, late:], receipt)
    clips: list[Floats] = [
        out[late:, 0] if mono and plain else out[late:] for out, plain in zip(job.outputs, flat, strict=True)
    ]
    return Batch(clips, receipt)
