"""Synthetic operands for timing kernels, without NumPy."""

import functools
import random
from array import array
from collections.abc import Sequence
from typing import Any

from fatsimd import _native
from fatsimd.core.planner import WORD, Choices, Operation, Value, external, make_plan

Places = tuple[Sequence[int], Sequence[int]]  # each row's position, and each row's sequence

# In every format, these bytes make scales and weights that are finite and not subnormal.
_HARMLESS = bytes(0x30 | byte & 0xF for byte in range(256))


def stored_row(format: str, columns: int) -> bytes:
    """One row of random weights, as a GGUF file stores it."""
    return random.Random(0).randbytes(_native.row_bytes(format, columns)).translate(_HARMLESS)


def noise(count: int) -> "array[float]":
    """Uniform in [-1, 1). It repeats with a prime period, so that neighbouring rows and blocks differ."""
    generator = random.Random(0)
    period = array("f", [generator.random() * 2 - 1 for _ in range(4099)])
    return (period * (count // len(period) + 1))[:count]


def isolated(
    operations: list[Operation], choices: Choices, places: Places, cache: _native.Cache | None, threads: int
) -> tuple[_native.Run, memoryview]:
    """A run of operations that are cut out of their graph and given noise, and the memory of its outputs."""
    positions, sequences, rows = external(1), external(1), len(places[0])
    bindings: dict[Value, Any] = {}
    result = memoryview(bytearray(sum(WORD * rows * op.out.width for op in operations if op.out)))
    unused, detached = result, []
    shared_noise = functools.cache(noise)
    for operation in operations:
        inputs = [external(value.width) for value in operation.inputs]
        if not operation.share:  # not a product, so attention or a store into the KV cache
            inputs[1:3] = positions, sequences
        bindings |= {value: shared_noise(rows * value.width) for value in inputs}
        if operation.name == "experts":
            bindings[inputs[1]] = _picks(operation, rows)
        if out := operation.out and external(operation.out.width):
            bindings[out], unused = unused[: WORD * rows * out.width], unused[WORD * rows * out.width :]
        detached.append(Operation(operation.name, out, tuple(inputs), operation.fields))
    if positions in bindings:
        bindings |= {positions: array("i", places[0]), sequences: array("i", places[1])}
    run = make_plan(detached, rows, choices).start(threads, bindings)
    if cache:
        run.bind_cache(cache)
    return run, result


def _picks(operation: Operation, rows: int) -> "array[int]":
    """A random choice of experts for each row."""
    draw, experts, chosen = random.Random(0).sample, operation.fields["experts"], operation.fields["chosen"]
    return array("i", [expert for _ in range(rows) for expert in sorted(draw(range(experts), chosen))])
