"""Golden files: a program's inputs and outputs, kept to notice any later change of a bit."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fatsimd._errors import FileError
from fatsimd.core.output_files import writing
from fatsimd.dsp.ir import Floats, Graph

VERSION = 1
_MARK = "fatsimd_golden"

Recording = tuple[Floats, Floats]  # an input and its output, [frames, channels]


def _arrays(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except FileNotFoundError:
        raise FileError(f"{path}: there is no such golden file; make it with --update") from None
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        arrays = {}
    if _MARK not in arrays:
        raise FileError(f"{path}: is damaged, or is not a golden file; remove it, or give another name")
    return arrays


def check_replaceable(path: Path) -> None:
    """Only a golden file may be overwritten, so that a mistyped name cannot destroy a recording."""
    if path.exists():
        _arrays(path)


def read(path: Path, graph: Graph) -> dict[str, Recording]:
    arrays = _arrays(path)
    if (version := arrays[_MARK].tolist()) != VERSION:
        raise FileError(
            f"{path}: has version {version!r:.20}, and this fatsimd reads version {VERSION}; "
            "upgrade fatsimd, or use --update"
        )
    names = [key.removeprefix("input ") for key in arrays if key.startswith("input ")]
    found: dict[str, Any] = {name: (arrays[f"input {name}"], arrays.get(f"output {name}")) for name in names}
    parts = [part for pair in found.values() for part in pair]
    if not parts or not all(x is not None and x.dtype == np.float32 and x.ndim == 2 for x in parts):
        raise FileError(f"{path}: is damaged; make it again with --update")
    rate, channels = np.asarray(arrays.get("sample_rate")).tolist(), {x.shape[1] for x in parts[::2]}
    if (rate, channels) != (graph.sample_rate, {graph.channels}):
        raise FileError(
            f"{path}: was made for {max(channels)} channel(s) at {rate!r:.20} Hz, not {graph.channels} at "
            f"{graph.sample_rate}; give --channels and --rate, or use --update"
        )
    return found


def write(path: Path, graph: Graph, recordings: dict[str, Recording]) -> None:
    """The inputs are kept too, since NumPy's sines and noise may differ on another machine."""
    arrays: dict[str, Any] = {_MARK: VERSION, "sample_rate": graph.sample_rate}
    for name, (audio, output) in recordings.items():
        arrays |= {f"input {name}": audio, f"output {name}": output}
    with writing(path) as file:
        np.savez_compressed(file, **arrays)
