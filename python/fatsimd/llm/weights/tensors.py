"""Takes a checkpoint's tensors by their GGUF names, checks them, and packs them."""

import contextlib
import itertools
import math
import re
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple, cast

from fatsimd import _native
from fatsimd._errors import ArgumentError, FileError, UnsupportedError
from fatsimd.core.convert import convert
from fatsimd.core.machine import formats
from fatsimd.llm.files.checkpoint import Checkpoint
from fatsimd.llm.files.tensor import Tensor
from fatsimd.llm.weights.recipes import fitting_format, wanted_format

# Stored bytes are packed and released this many at a time, so a tensor is never resident twice.
_SLICE_BYTES = 16 << 20
_SLICE_WEIGHTS = 2 << 20  # when converting, which is slower than copying: Ctrl-C waits for a slice


class Part(NamedTuple):
    """A stored matrix, or the matrices of a layer's experts, and the format that it runs in."""

    name: str  # in GGUF
    shape: tuple[int, ...]  # in GGUF
    pieces: tuple[Tensor, ...]  # of two dimensions and one format; their rows follow one another
    transposed: bool  # the pieces' columns are its rows
    format: str
    wanted: str  # differs from `format` if the rows are no multiple of its block

    @property
    def tensor(self) -> Tensor:
        return self.pieces[0]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def slices(self, step: int) -> Iterator[tuple[int, memoryview]]:
        """Counts of at most `step` rows, with their stored bytes, which are released after their use."""
        row_bytes = _native.row_bytes(self.tensor.format, self.shape[-1])
        for piece in self.pieces:
            data = _transpose(piece) if self.transposed else piece.data()
            for start in range(0, piece.nbytes, step * row_bytes):
                stop = min(start + step * row_bytes, piece.nbytes)
                yield (stop - start) // row_bytes, data[start:stop]
                piece.release(start, stop)


def _transpose(tensor: Tensor) -> memoryview:
    import numpy as np

    words = np.frombuffer(tensor.data(), f"u{formats()[tensor.format].bytes}").reshape(tensor.shape)
    return np.ascontiguousarray(words.T).data.cast("B")


@dataclass(frozen=True)
class Stack:
    """One packed matrix whose rows are those of its parts."""

    matrix: _native.Matrix
    parts: tuple[Part, ...]
    name: str  # says all that decides its bytes, given the model's files


class Weights:
    """Matrices are only laid out as they are asked for. `pack` then reads them all."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        stored_name: Callable[[str], str],
        recipe: str | None,
        layers: int,
        packed: Mapping[str, memoryview] | None = None,
    ) -> None:
        """`packed` has the bytes of stacks that need no packing, by their names."""
        self._packed = packed or {}
        self.stacks: list[Stack] = []
        self.vectors: dict[str, array[float]] = {}
        self._checkpoint, self._recipe, self._layers = checkpoint, recipe, layers
        self._stored_name = stored_name if checkpoint.kind == "safetensors" else str
        self._unused = dict(checkpoint.tensors)

    def skip(self, name: str) -> None:
        self._unused.pop(self._stored_name(name), None)

    def skip_all(self, pattern: str) -> None:
        """Those whose stored names match."""
        self._unused = {name: each for name, each in self._unused.items() if not re.fullmatch(pattern, name)}

    def rows_of(self, name: str) -> int:
        tensor = self._find(self._stored_name(name))
        if not (rows := (*tensor.shape, 0)[0]):
            raise FileError(
                f"{self._checkpoint.name}: tensor {tensor.name} has no rows; convert the model again"
            )
        return rows

    def vector(self, name: str, length: int, offset: float = 0) -> "array[float]":
        tensor = self._take(self._stored_name(name), (length,))
        stored, format = tensor.data(), tensor.format
        floats = bytes(stored) if format == "f32" else convert(stored, format, "f32", 1, length, 1)
        values = array("f", floats)
        self.vectors[name] = array("f", [value + offset for value in values]) if offset else values
        return self.vectors[name]

    def divisors(self, name: str, length: int) -> "array[float]":
        values = self.vector(name, length)
        if not all(value > 0 for value in values):
            raise FileError(
                f"{self._checkpoint.name}: tensor {name} is not all positive; convert the model again"
            )
        return values

    def matrix(self, name: str, rows: int, columns: int, *, is_head: bool = False) -> _native.Matrix:
        return self._stack([self._matrix_part(name, rows, columns, is_head=is_head)], columns)

    def stacked(
        self, rows: Mapping[str, int], columns: int, *, transposed: bool = False
    ) -> list[_native.Matrix]:
        """Matrices with one input, as few as their formats allow: a taller product has fewer barriers."""
        parts = [
            self._matrix_part(name, count, columns, transposed=transposed) for name, count in rows.items()
        ]
        return [
            self._stack(list(alike), columns)
            for _, alike in itertools.groupby(parts, lambda part: part.format)
        ]

    def experts(
        self, name: str, count: int, rows: int, columns: int, half: int | None = None
    ) -> _native.Matrix:
        """Their matrices, one below the other. They are one tensor, or a `half` of each of one tensor's
        matrices, or, if the stored name has a {} for its number, a tensor each."""
        stored = self._stored_name(name)
        if "{}" in stored:
            pieces = [
                self._take(stored.replace("{}", str(expert)), (rows, columns)) for expert in range(count)
            ]
        else:
            halves = 1 if half is None else 2
            whole = self._take(stored, (count, halves * rows, columns))
            size = whole.nbytes // (count * halves)
            pieces = [
                replace(whole, shape=(rows, columns), nbytes=size, offset=whole.offset + index * size)
                for index in range(half or 0, count * halves, halves)
            ]
        if odd := next((piece for piece in pieces if piece.format != pieces[0].format), None):
            raise UnsupportedError(
                f"{self._checkpoint.name}: tensor {odd.name} is {odd.format.upper()}, but "
                f"{pieces[0].name} is {pieces[0].format.upper()}; a layer's experts must have one format"
            )
        return self._stack([self._part(name, (count, rows, columns), pieces)], columns)

    def check_all_used(self) -> None:
        """A tensor that nothing reads is a feature that would silently be missing."""
        for name in self._unused:
            if not name.endswith("rotary_emb.inv_freq"):  # derived from the settings
                raise UnsupportedError(
                    f"{self._checkpoint.name}: tensor {name} is not part of the "
                    f"{self._checkpoint.architecture} architecture as fatsimd runs it"
                )

    def unpacked(self) -> list[Stack]:
        return [stack for stack in self.stacks if not stack.matrix.borrowed]

    def pack(self, threads: int) -> None:
        for stack in self.unpacked():
            row = 0
            for part in stack.parts:
                for count, data in part.slices(_rows_at_once(part)):
                    stack.matrix.fill(row, count, part.tensor.format, data, threads)
                    row += count

    def _find(self, stored: str) -> Tensor:
        if stored not in self._checkpoint.tensors:
            raise FileError(
                f"{self._checkpoint.name}: tensor {stored} is missing; convert or download the model again"
            )
        return self._checkpoint.tensors[stored]

    def _take(self, stored: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._find(stored)
        if tensor.format not in formats():
            raise UnsupportedError(
                f"{self._checkpoint.name}: tensor {tensor.name} is {tensor.format.upper()}, which is not "
                f"supported; the formats are {', '.join(formats()).upper()}"
            )
        if tensor.shape != shape:
            raise FileError(
                f"{self._checkpoint.name}: tensor {tensor.name} has the shape {list(tensor.shape)}, but the "
                f"model's settings say {list(shape)}"
            )
        self._unused.pop(stored, None)
        return tensor

    def _matrix_part(
        self, name: str, rows: int, columns: int, *, is_head: bool = False, transposed: bool = False
    ) -> Part:
        tensor = self._take(self._stored_name(name), (columns, rows) if transposed else (rows, columns))
        return self._part(name, (rows, columns), [tensor], is_head)._replace(transposed=transposed)

    def _part(self, name: str, shape: tuple[int, ...], pieces: list[Tensor], is_head: bool = False) -> Part:
        stored = pieces[0].format
        wanted = wanted_format(self._recipe, name, self._layers, is_head) if self._recipe else stored
        return Part(name, shape, tuple(pieces), False, fitting_format(wanted, shape[-1], stored), wanted)

    def _stack(self, parts: list[Part], columns: int) -> _native.Matrix:
        shape = parts[0].format, sum(part.rows for part in parts), columns
        name, matrix = "{} {}x{} ".format(*shape) + "+".join(part.name for part in parts), None
        if name in self._packed:
            with contextlib.suppress(ArgumentError):  # bytes of another length
                matrix = _native.Matrix(*shape, self._packed[name])
        matrix = matrix or self._new_matrix(*shape)
        self.stacks.append(Stack(matrix, tuple(parts), name))
        return matrix

    def _new_matrix(self, format: str, rows: int, columns: int) -> _native.Matrix:
        return _native.Matrix(format, rows, columns)


class Outline(Weights):
    """For a model that will not run. A forward pass only reads a matrix's shape, so none gets memory."""

    def _new_matrix(self, format: str, rows: int, columns: int) -> _native.Matrix:
        return cast(_native.Matrix, SimpleNamespace(format=format, rows=rows, columns=columns))


def _rows_at_once(part: Part) -> int:
    stored, columns = part.tensor.format, part.shape[-1]
    rows = (
        _SLICE_BYTES / _native.row_bytes(stored, columns)
        if stored == part.format
        else _SLICE_WEIGHTS / columns
    )
    return 64 * math.ceil(rows / 64)
