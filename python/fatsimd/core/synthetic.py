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


def stored_rows(format: str, rows: int, columns: int) -> bytes:
    """Equal rows of random weights, as a GGUF file stores them."""
    return random.Random(0).randbytes(_native.row_bytes(format, columns)).translate(_HARMLESS) * rows


def filled_matrix(format: str, rows: int, columns: int) -> _native.Matrix:
    matrix = _native.Matrix(format, rows, columns)
    matrix.fill(0, rows, format, stored_rows(format, rows, columns), 1)
    return matrix


def attention_layer(
    format: str, depth: int, heads: int, kv_heads: int, head_size: int
) -> tuple[Operation, Operation, _native.Cache]:
    """A store into a KV cache, attention on that cache, and the cache, which is filled to that depth."""
    cache = _native.Cache(format, 1, depth, [(kv_heads, head_size)])
    cache.resize(0, depth)
    keys, queries, index = external(kv_heads * head_size), external(heads * head_size), external(1)
    layer = {"format": format, "kv_heads": kv_heads, "head_size": head_size}
    store = Operation("store", None, (keys, index, index, keys), layer)
    isolated([store], {}, (range(depth), [0] * depth), cache, 1)[0].execute(depth)
    fields = layer | {"heads": heads, "value": head_size**-0.5}
    return store, Operation("attention", queries, (queries, index, index), fields), cache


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


def isolated_on(
    isa: str, operations: list[Operation], positions: range, cache: _native.Cache | None, threads: int = 1
) -> _native.Run:
    """Operations of one site, on that instruction set, for those positions of one sequence."""
    choices = {operations[0].site: {"vector_isa": isa, "tile_isa": isa}}
    return isolated(operations, choices, (positions, [0] * len(positions)), cache, threads)[0]


def _picks(operation: Operation, rows: int) -> "array[int]":
    """A random choice of experts for each row."""
    draw, experts, chosen = random.Random(0).sample, operation.fields["experts"], operation.fields["chosen"]
    return array("i", [expert for _ in range(rows) for expert in sorted(draw(range(experts), chosen))])
