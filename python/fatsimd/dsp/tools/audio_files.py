"""Reads and writes audio files block by block, through soundfile."""

import contextlib
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from fatsimd._errors import ArgumentError, FileError
from fatsimd.core import output_files
from fatsimd.dsp.analysis.extras import need
from fatsimd.dsp.ir import Floats

BLOCK = 1 << 15

_SMALL_FILE = (1 << 32) - (1 << 20)  # the most bytes of samples under a header with 32-bit sizes
_LARGE_FORMATS = "RF64", "W64", "CAF", "FLAC", "OGG", "MP3"
_WAVES = "WAV", "WAVEX", "RF64"
_SUFFIXES = {"AIF": "AIFF", "AIFC": "AIFF", "OGA": "OGG", "OPUS": "OGG", "WAVE": "WAV"}
_FLOATS = {"FLOAT": 32, "DOUBLE": 64}
_INTEGERS = {"PCM_S8": 8, "PCM_U8": 8} | {
    f"{kind}_{bits}": bits for kind in ("PCM", "ALAC") for bits in (16, 20, 24, 32)
}
_LOSSY = "VORBIS", "OPUS", "MPEG_LAYER_III"  # they take floats; the telephone codecs take 16 bits
# libsndfile keeps half of an SD2 in a second file, fails at DWVW_12, and wraps G.72x near full scale.
_UNSAFE = "SD2", "DWVW_12", "G721_32", "G723_24", "G723_40"


def _soundfile() -> Any:
    return need("soundfile", "reading and writing audio")


@dataclass(frozen=True)
class Input:
    path: Path
    rate: int  # after resampling, as `frames` is
    frames: int  # as the header says
    channels: int
    format: str
    subtype: str
    tags: dict[str, str]
    blocks: Iterator[Floats]


def _blocks(path: Path, file: Any) -> Iterator[Floats]:
    # libsndfile reads what there is of a WAV or AIFF that is cut short, and says so only in its log.
    sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info)
    if sizes and int(sizes[2]) < int(sizes[1]) < _SMALL_FILE // 2:
        warnings.warn(f"{path} is cut short: it has {sizes[2]} of {sizes[1]} bytes of audio", stacklevel=1)
    frames = 0
    with file:  # closed at its end, since Windows does not replace an open file
        try:
            while len(block := file.read(BLOCK, "float32", always_2d=True)):
                frames += len(block)
                yield block
            # A FLAC file of unknown length claims a huge number of frames.
            if file.format == "FLAC" and frames < file.frames < 1 << 62:
                raise FileError(f"{path}: is damaged or cut short: it has {frames} of {file.frames} frames")
        except _soundfile().LibsndfileError as error:
            raise FileError(f"{path}: is damaged or cut short: {error.error_string}") from None


def _resampled(blocks: Iterator[Floats], old: int, new: int, channels: int) -> Iterator[Floats]:
    resampler = need("soxr", "resampling").ResampleStream(old, new, channels, quality="VHQ")
    for block in blocks:
        yield resampler.resample_chunk(block)
    yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)


@contextlib.contextmanager
def reading(path: Path, rate: int | None = None) -> Iterator[Input]:
    """Blocks of [frames, channels], resampled if `rate` is not the file's."""
    soundfile = _soundfile()
    if not path.exists() or path.is_dir():
        raise FileError(f"{path}: {'is a directory' if path.is_dir() else 'there is no such file'}")
    if path.suffix.lower() == ".raw":
        raise FileError(f"{path}: raw audio does not say its rate and channels; convert it to WAV")
    try:
        file = soundfile.SoundFile(path)
    except soundfile.LibsndfileError as error:
        cause = error.error_string if os.access(path, os.R_OK) else "check its permissions"
        raise FileError(f"{path}: cannot be read as audio: {cause}") from None
    with file:
        # Otherwise soundfile seeks after every read, which makes MP3's decoder drop its state and click.
        file.seekable = lambda: False
        blocks, rate = _blocks(path, file), rate or file.samplerate
        if rate != file.samplerate:
            blocks = _resampled(blocks, file.samplerate, rate, file.channels)
        frames = math.ceil(file.frames * rate / file.samplerate)
        yield Input(
            path, rate, frames, file.channels, file.format, file.subtype, file.copy_metadata(), blocks
        )


def beginning(audio: Input, frames: int) -> Floats:
    parts, count = [np.zeros((0, audio.channels), np.float32)], 0
    while count < frames and (block := next(audio.blocks, None)) is not None:
        parts.append(block)
        count += len(block)
    return np.concatenate(parts)[:frames]


@dataclass(frozen=True)
class Encoding:
    format: str
    subtype: str
    rate: int
    channels: int

    @property
    def holds_floats(self) -> bool:
        return self.subtype in _FLOATS

    def fits(self, frames: int) -> bool:
        bits = (_FLOATS | _INTEGERS).get(self.subtype, 8)
        return self.format in _LARGE_FORMATS or frames * self.channels * bits // 8 <= _SMALL_FILE


def choose_encoding(
    path: Path, like: Input | None, format: str | None, subtype: str | None
) -> tuple[str, str]:
    """The input's format and subtype, as far as the options and the output's suffix allow."""
    soundfile = _soundfile()
    formats = [name for name in soundfile.available_formats() if name not in _UNSAFE]
    suffix = path.suffix[1:].upper()
    old_format, old_subtype = (like.format, like.subtype) if like else ("WAV", "FLOAT")
    named = _SUFFIXES.get(suffix, suffix)
    if not format and suffix and named not in formats and not (like and like.path.suffix == path.suffix):
        raise ArgumentError(f"{path}: no format is known for {path.suffix}; use .wav or .flac, or --format")
    kept = named not in formats or (named == "WAV" and old_format in _WAVES)
    format = (format or (old_format if kept else named)).upper()
    if format not in formats:
        raise ArgumentError(f"no format {format!r:.40} can be written; these can: {', '.join(formats)}")
    subtypes = [name for name in soundfile.available_subtypes(format) if name not in _UNSAFE]
    if subtype:
        if subtype.upper() not in subtypes:
            raise ArgumentError(f"{format} has no subtype {subtype!r:.40}; it has {', '.join(subtypes)}")
        return format, subtype.upper()
    carried = [old_subtype] if format == old_format or old_subtype in _FLOATS | _INTEGERS else []
    preferred = ["OPUS"] if suffix == "OPUS" else []
    preferred += [*carried, "PCM_24", soundfile.default_subtype(format)]
    return format, next(name for name in [*preferred, *subtypes] if name in subtypes)


def _encoded(block: Floats, subtype: str) -> Any:
    """Rounds and saturates here, so that nothing wraps and a file's own samples come back unchanged."""
    if subtype in _FLOATS:
        return block
    block = np.clip(np.where(np.isnan(block), 0, block), -1, 1)
    if subtype in _LOSSY:
        return block
    bits = _INTEGERS.get(subtype, 16)
    steps = np.minimum(np.rint(block.astype(np.float64) * 2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return steps.astype(np.int16) << 16 - bits if bits <= 16 else steps.astype(np.int32) << 32 - bits


def _check_space_and_sync(file: IO[bytes]) -> None:
    """libsndfile does not report a failure to write a compressed file's end. So this checks that the disk
    still has room, by appending some bytes and cutting them off again."""
    size = file.seek(0, os.SEEK_END)
    for _ in range(2):  # the first may be cut short without an error
        os.write(file.fileno(), bytes(1 << 16))
    os.ftruncate(file.fileno(), size)
    os.fsync(file.fileno())


@contextlib.contextmanager
def writing(path: Path, encoding: Encoding, tags: dict[str, str]) -> Iterator[Callable[[Floats], None]]:
    """Gives a function that takes blocks. `path` is replaced only once the new file is whole and on disk."""
    soundfile, frames = _soundfile(), 0
    incomplete = FileError(f"{path}: could not be written to its end, and is unchanged; is the disk full?")

    def write(block: Floats) -> None:
        nonlocal frames
        frames += len(block)
        if not encoding.fits(frames):
            raise FileError(f"{path}: {encoding.format} holds only 4 GB; use --format RF64, W64, CAF or FLAC")
        try:
            file.write(_encoded(block, encoding.subtype))
        except AssertionError:  # soundfile's answer to a short write
            raise incomplete from None

    with output_files.writing(path, seekable=True) as partial:
        try:
            file = soundfile.SoundFile(
                partial.name, "w", encoding.rate, encoding.channels, encoding.subtype, format=encoding.format
            )
        except soundfile.LibsndfileError as error:
            raise FileError(
                f"{path}: cannot be written as {encoding.format} {encoding.subtype} with {encoding.channels} "
                f"channel(s) at {encoding.rate} Hz: {error.error_string}"
            ) from None
        try:
            with file:
                for name, text in tags.items():
                    with contextlib.suppress(soundfile.LibsndfileError):  # the format has no such tag
                        setattr(file, name, text)
                yield write
            _check_space_and_sync(partial)
        except (soundfile.LibsndfileError, OSError):
            raise incomplete from None
