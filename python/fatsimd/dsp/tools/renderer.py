"""Runs a file through a program, in bounded memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fatsimd._errors import FileError
from fatsimd.dsp.ir import Floats, reference
from fatsimd.dsp.program import Program
from fatsimd.dsp.runtime.streams import Stream, process
from fatsimd.dsp.tools import audio_files
from fatsimd.dsp.tools.audio_files import BLOCK, Encoding, Input
from fatsimd.tuning.profiles.profile import Profile

QUIET = 1e-5  # -100 dBFS, which is less than half a step of 16 bits
LONGEST_TAIL = 30.0  # seconds


@dataclass(frozen=True)
class RenderOptions:
    format: str | None = None
    subtype: str | None = None
    seconds: float | None = None  # of a generator
    tail: float | None = None  # seconds; None is until it has decayed
    max_tail: float = LONGEST_TAIL
    threads: int | None = None


@dataclass
class OutputStats:
    frames: int = 0  # written, with the tail
    tail_frames: int = 0
    tail_was_cut: bool = False
    peak: float = 0.0
    over_full_scale: int = 0
    non_finite_inputs: int = 0
    non_finite_outputs: int = 0


def _silence(frames: int, channels: int) -> Iterator[Floats]:
    for start in range(0, frames, BLOCK):
        yield np.zeros((min(BLOCK, frames - start), channels), np.float32)


def _idle_stream(program: Program, frames: int) -> Stream | None:
    """An effect with an offset, a hiss or an oscillator never falls silent. Its tail is over when it
    sounds like a second stream that never had any input. Returns such a stream, or None if it is silent."""
    idle = program.stream()
    sounds = any((abs(process(idle, block)) >= QUIET).any() for block in _silence(frames, idle.channels))
    idle.reset()
    return idle if sounds else None


def _tail(stream: Stream, idle: Stream | None, gap: int, most: int, stats: OutputStats) -> Iterator[Floats]:
    """Ends at the last sound before a silence of `gap` frames, which is longer than any delay."""
    held: list[Floats] = []
    quiet = 0
    for silence in _silence(most, stream.channels):
        block = process(stream, silence)
        with np.errstate(all="ignore"):
            own = block - process(idle, silence) if idle else block
        loud = np.flatnonzero((np.isfinite(own) & (abs(own) >= QUIET)).any(axis=1))
        end = int(loud[-1]) + 1 if len(loud) else 0
        if end:
            yield from [*held, block[:end]]
            held, quiet = [], 0
        held.append(block[end:])
        quiet += len(block) - end
        if quiet >= gap:
            return
    stats.tail_was_cut = True


def _outputs(
    program: Program, stream: Stream, blocks: Iterable[Floats], options: RenderOptions, stats: OutputStats
) -> Iterator[Floats]:
    """Without the latency, and with the tail."""
    rate, latency, idle = program.sample_rate, stream.latency, None
    gap = reference.longest_memory(program.graph()) + round(rate / 10)
    most = round(options.max_tail * rate)
    if decays := options.tail is None and stream.channels > 0:
        idle = _idle_stream(program, min(gap, most) + round(rate))
    for source in (blocks, _silence(stream.latency, stream.channels)):
        for block in source:
            if idle:
                process(idle, np.zeros_like(block))
            yield process(stream, block)[latency:]
            latency = max(latency - len(block), 0)
    silence = _silence(round((options.tail or 0) * rate), stream.channels)
    for block in _tail(stream, idle, gap, most, stats) if decays else (process(stream, b) for b in silence):
        stats.tail_frames += len(block)
        yield block


def _count(block: Floats, stats: OutputStats) -> None:
    sizes = abs(block)
    finite = np.isfinite(sizes)
    stats.frames += len(block)
    stats.peak = max(stats.peak, float(sizes.max(initial=0, where=finite)))
    stats.over_full_scale += int(np.count_nonzero(sizes > 1))
    stats.non_finite_outputs += block.size - int(np.count_nonzero(finite))


def render_file(
    program: Program,
    source: Input | None,
    path: Path,
    options: RenderOptions,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Returns the receipt. A generator takes only its length and format from `source`."""
    stream, rate, stats = program.stream(threads=options.threads), round(program.sample_rate), OutputStats()
    frames = source.frames if source and options.seconds is None else round((options.seconds or 0) * rate)
    blocks = source.blocks if source and stream.channels else _silence(frames, 0)
    format, subtype = audio_files.choose_encoding(path, source, options.format, options.subtype)
    encoding = Encoding(format, subtype, rate, stream.output_channels)
    tail = options.max_tail if options.tail is None else options.tail
    if format in ("WAV", "WAVEX") and not encoding.fits(frames + round(tail * rate)):
        encoding = replace(encoding, format="RF64")
    if not encoding.fits(frames):
        raise FileError(f"{path}: {format} holds only 4 GB; use --format RF64, W64, CAF or FLAC")
    digest = hashlib.sha256()
    with audio_files.writing(path, encoding, source.tags if source else {}) as write:
        for block in _outputs(program, stream, blocks, options, stats):
            _count(block, stats)
            digest.update(block.data)
            write(block)
            progress(stats.frames, max(frames, stats.frames))
    stats.non_finite_inputs = stream.faults.inputs
    return stream.receipt | {
        "latency": stream.latency,
        "parameters": {name: list(each.default) for name, each in program.parameters.items()},
        "output": asdict(encoding)
        | asdict(stats)
        | {"clipped": 0 if encoding.holds_floats else stats.over_full_scale, "sha256": digest.hexdigest()},
    }


def profile_file(
    program: Program, source: Input | None, seconds: float | None, size: int, threads: int
) -> Profile:
    """Of a stream that gets the file in blocks of `size` frames, as from a host."""
    stream = program.stream(threads=threads, profile=True)
    frames = source.frames if source and seconds is None else round((seconds or 0) * program.sample_rate)
    left = np.empty((0, stream.channels), np.float32)
    for block in source.blocks if source and stream.channels else _silence(frames, 0):
        left = np.concatenate([left, block])
        while len(left) >= size:
            process(stream, left[:size])
            left = left[size:]
    process(stream, left)
    return stream.profile()


def notes(output: dict[str, Any]) -> Iterator[str]:
    """The warnings that follow from a receipt's `output`."""
    over = f"the peak is {20 * np.log10(max(output['peak'], 1)):+.1f} dBFS"
    floats = output["subtype"] in ("FLOAT", "DOUBLE")
    if output["clipped"]:
        yield f"{output['clipped']:,} samples were clipped, as {over}; lower the gain, or use --subtype FLOAT"
    elif output["over_full_scale"]:
        yield f"{output['over_full_scale']:,} samples would clip on playback, as {over}; the file keeps them"
    if output["non_finite_inputs"] or output["non_finite_outputs"]:
        yield (
            f"{output['non_finite_inputs']:,} input and {output['non_finite_outputs']:,} output samples were "
            f"NaN or infinite; {'the file keeps them' if floats else 'a NaN is written as 0'}"
        )
    if output["tail_was_cut"]:
        yield "the tail may ring on beyond the file's end; allow more with --max-tail, or give --tail"
