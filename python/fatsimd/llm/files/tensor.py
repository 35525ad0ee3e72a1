"""A tensor as a file stores it."""

import contextlib
import mmap
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from fatsimd.llm.files.source import damaged, truncated

# One page fault can map this much of the page cache, and so bring back pages that were already released.
_LARGEST_FAULT = 2 << 20


@dataclass(frozen=True)
class Tensor:
    name: str
    format: str  # the GGML type's name in lower case: "q8_0", "f32", "bf16"
    shape: tuple[int, ...]  # row-major, as in NumPy: (rows, k)
    nbytes: int
    path: Path
    offset: int  # of the first byte in the file; safetensors does not promise any alignment
    contents: mmap.mmap = field(repr=False, compare=False)

    def data(self) -> memoryview:
        """The stored bytes, read-only and not copied."""
        return memoryview(self.contents)[self.offset : self.offset + self.nbytes]

    def release(self, start: int = 0, stop: int | None = None) -> None:
        """Drops the pages of `data()[start:stop]` from the resident set. They stay readable."""
        start, stop, _ = slice(start, stop).indices(self.nbytes)
        if start >= stop or not hasattr(mmap, "MADV_DONTNEED"):
            return
        # Rounding outwards is harmless: a neighbour's page is read from the file again when touched.
        first = (self.offset + start) // _LARGEST_FAULT * _LARGEST_FAULT
        with contextlib.suppress(OSError):  # locked pages stay
            self.contents.madvise(mmap.MADV_DONTNEED, first, self.offset + stop - first)


def check_extents(tensors: Iterable[Tensor]) -> None:
    """Checks that the tensors of one file lie inside it and share no bytes, so reading cannot fault later."""
    ordered = sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes))
    for tensor in ordered:
        end, size = tensor.offset + tensor.nbytes, len(tensor.contents)
        if end > size:
            raise truncated(tensor.path, f"tensor {tensor.name}", end, size)
    for before, after in pairwise(ordered):
        if before.offset + before.nbytes > after.offset:
            raise damaged(after.path, f"tensors {before.name} and {after.name} overlap")
