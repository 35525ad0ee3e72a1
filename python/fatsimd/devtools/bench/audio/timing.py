"""Times one job on every side, in turns."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fatsimd import _native, dsp
from fatsimd._errors import Error, UnsupportedError
from fatsimd.devtools.bench.audio import compiled, packages
from fatsimd.devtools.bench.audio.designs import RATE
from fatsimd.devtools.bench.audio.jobs import EXAMPLES, JOBS, Job
from fatsimd.devtools.bench.audio.sides import Side, Sides, of_call
from fatsimd.devtools.bench.audio.targets import BACK_ENDS, DEFAULT, FUSED, NUMBA, TAIL, on_two_threads
from fatsimd.devtools.bench.report import Record

FRAMES = 5 * RATE
_AGREEMENT_DB = -60  # float32 filters at 40 Hz differ by about -80 dB with the order of their arithmetic
_PASSES_SHARE = 8  # the passes get that part of the clip
# Each of the others would cost a run of the C compiler for every example.
_PASSES = {DEFAULT: dsp.PASSES, FUSED: ("fusion", "unroll")}


def clip(frames: int, channels: int) -> Any:
    """Noise that swells four times a second, so that compressors and limiters have work."""
    swell = np.linspace(0.05, 0.9, RATE // 4) ** 2
    noise = np.random.default_rng(1).uniform(-1, 1, (frames, channels))
    return (noise * np.resize(swell, frames)[:, None]).astype(np.float32)


def _tail(audio: Any) -> Any:
    """It starts just loud enough to be heard, and soon fades through the subnormals into silence."""
    exponents = np.linspace(-45, -1000, len(audio))[:, None]
    with np.errstate(under="ignore"):
        return (audio * np.exp2(exponents)).astype(np.float32)


def _ours(job: Job, audio: Any, label: str, threads: int = 1, off: Sequence[str] = ()) -> Side | str:
    try:
        program = dsp.compile(job.effect, RATE, channels=job.channels, backend=BACK_ENDS[label], off=off)
    except UnsupportedError as error:
        return str(error)
    stream = program.stream(threads=threads)
    out = np.empty((len(audio), stream.output_channels), np.float32)
    return of_call(lambda: stream.process(audio if job.channels else len(audio), out), np.asarray)


def race(name: str, sides: Sides, repetitions: int, seconds: float) -> Record:
    """A side with the same algorithm must first give about the output of the default back end."""
    present = {label: side for label, side in sides.items() if isinstance(side, Side)}
    ours, results = present[DEFAULT].output, {}
    for label, side in present.items():
        results[label] = result = dict[str, Any](seconds=[], note=side.note, difference=None)
        if side.output is not None:
            result["difference"] = float(np.linalg.norm(side.output - ours) / np.linalg.norm(ours))
            if not result["difference"] < 10 ** (_AGREEMENT_DB / 20):
                raise Error(f"{name}: {label} and fatsimd differ by {result['difference']:.2g} of the output")
    for _ in range(repetitions):
        for label, side in present.items():
            results[label]["seconds"].append(side.turn(seconds))
    return {"sides": results, "absent": {label: why for label, why in sides.items() if label not in present}}


def _passes(name: str, audio: Any, label: str, repetitions: int, seconds: float) -> Record:
    """For each pass, the seconds without it and with it."""
    job, found = JOBS[name], {}
    whole = _ours(job, audio, label)
    for each in _PASSES[label] if isinstance(whole, Side) else ():
        pair = {DEFAULT: whole, each: _ours(job, audio, label, off=[each])}
        sides = race(name, pair, repetitions, seconds / 4)["sides"]
        found[each] = {"without": sides[each]["seconds"], "with": sides[DEFAULT]["seconds"]}
    return found


def _compile_seconds(job: Job) -> float:
    start = time.perf_counter()
    dsp.compile(job.effect, RATE, channels=job.channels)
    return time.perf_counter() - start


def measure_job(name: str, repetitions: int, seconds: float) -> Record:
    job = JOBS[name]
    audio, program = clip(FRAMES, job.channels), dsp.compile(job.effect, RATE, channels=job.channels)
    sides = {label: _ours(job, audio, label) for label in BACK_ENDS}
    for label in BACK_ENDS if name == "synthesizer" else ():
        lone = _native.info()["threads"] < 2
        sides[on_two_threads(label)] = "there is one core" if lone else _ours(job, audio, label, threads=2)
    if name in EXAMPLES and job.channels and isinstance(fading := _ours(job, _tail(audio), DEFAULT), Side):
        sides[TAIL] = fading._replace(output=None)
    with tempfile.TemporaryDirectory(prefix="fatsimd-") as folder:
        if job.design:
            design, outputs = job.design(), program.graph().output_channels
            sides |= compiled.sides(name, design, audio, outputs, Path(folder), seconds)
            sides[NUMBA] = packages.numba_side(name, design, audio, outputs)
        if job.packages:
            sides |= job.packages(np.ascontiguousarray(audio.T))
        row = {"name": name, "frames": FRAMES, **race(name, sides, repetitions, seconds)}
    if name not in EXAMPLES:
        return row
    return row | {
        "vector_share": program.vector_share(),
        "compile_seconds": [_compile_seconds(job) for _ in range(repetitions)],
        "passes": {
            label: _passes(name, audio[: FRAMES // _PASSES_SHARE], label, repetitions, seconds)
            for label in _PASSES
        },
    }
