"""A model to measure, found and checked before any measuring starts."""

import sys
from pathlib import Path
from typing import NamedTuple

from fatsimd._errors import ArgumentError
from fatsimd.devtools.bench.settings import Settings
from fatsimd.llm.architectures import check_supported
from fatsimd.llm.files.checkpoint import open_checkpoint
from fatsimd.llm.load import DEFAULT_MODEL, DEFAULT_QUANT


class Subject(NamedTuple):
    model: str
    quant: str | None
    label: str  # never a path
    location: Path
    files: tuple[Path, ...]

    def command(self, action: str, threads: int, kv_cache: str) -> list[str]:
        """The start of a command line of fatsimd that loads it."""
        words = [sys.executable, "-m", "fatsimd", action, "-m", self.model, "--threads", str(threads)]
        return [*words, "--kv-cache", kv_cache, *(["--quant", self.quant] if self.quant else [])]


def find_subjects(settings: Settings) -> list[Subject]:
    subjects: list[Subject] = []
    for model in settings.models:
        name, quant = (model, settings.quant) if model else (DEFAULT_MODEL, settings.quant or DEFAULT_QUANT)
        checkpoint = open_checkpoint(name, check_supported)
        if (settings.peers or settings.peer_servers) and (checkpoint.kind != "gguf" or quant):
            raise ArgumentError("--peer compares on one file, so give a GGUF file with -m, and no --quant")
        label = Path(name).absolute().name.removesuffix(".gguf") + (f" at {quant}" if quant else "")
        if any(other.label == label for other in subjects):
            raise ArgumentError(f"two models are named {label}, and a report could not tell them apart")
        subjects.append(Subject(name, quant, label, checkpoint.location, checkpoint.files))
    return subjects
