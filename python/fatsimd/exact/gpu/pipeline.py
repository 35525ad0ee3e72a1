"""A product on a device: scan, then decompose, multiply, rebuild and redo each block."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fatsimd.exact.gpu import blocks, moduli
from fatsimd.exact.gpu.job import Job
from fatsimd.exact.gpu.kernels import GROUP, LINE, NORM_BITS, RUN, SPAN, TILE, Mode, Type
from fatsimd.exact.operands import Array
from fatsimd.exact.receipts import Record
from fatsimd.gpu.device import Buffer, DeviceMemoryError

MOST_WORKSPACE = 4 << 30
_LEAST_WORKSPACE = 32 << 20  # that is worth another try when memory is refused


@dataclass(frozen=True)
class Factor:
    """An operand on the device, as lines of terms: the rows of A or the columns of B."""

    data: Buffer
    starts: Array  # [matrix][line], in bytes
    stride: int
    terms: int
    type: int


def factor(data: Buffer, like: Any, batch: tuple[int, ...], dtype: np.dtype[Any], *, is_b: bool) -> Factor:
    """`like` has the operand's shape, strides and type. A table of starts serves any batch."""
    axes = list(zip(like.shape, like.strides, strict=True))
    terms, stride = axes.pop(-2 if is_b and len(axes) > 1 else -1)
    axes = axes or [(1, 0)]
    offsets = sum(np.ix_(*(np.arange(size, dtype=np.int64) * step for size, step in axes)))
    lines, line_stride = axes[-1]
    starts = np.broadcast_to(offsets, (*batch, lines)).reshape(-1, lines)

    kind, pairs = like.dtype.kind, dtype.kind == "c"
    flags = {
        Type.FLOATING: kind in "fc",
        Type.SIGNED: kind in "fci",
        Type.AS_DOUBLES: dtype.kind != "i",
        Type.COMPLEX: kind == "c",
        Type.IN_PAIRS: pairs,
        Type.IS_B: is_b,
        Type.ROTATED: pairs and is_b,
        Type.ACROSS: lines > 1 and abs(line_stride) < abs(stride),
    }
    bits = like.dtype.itemsize // (1 + (kind == "c")) + sum(flag for flag, holds in flags.items() if holds)
    return Factor(data, starts.repeat(1 + (pairs and is_b), axis=1), stride, terms << pairs, bits)


@dataclass(frozen=True)
class _Scanned:
    operand: tuple[Any, ...]  # the kernels' OPERAND
    lines: Buffer


def _scan(job: Job, x: Factor, mode: Mode, ratio: float) -> _Scanned:
    operand = x.data, job.upload(x.starts), np.int64(x.stride), x.type, x.starts.shape[1], x.terms
    count, least_kept = x.starts.size, np.float64(ratio if mode == Mode.FP64 else math.inf)
    lines = job.device.buffer(count * LINE.itemsize)
    job.launch("scan", -(-count // TILE), *operand, count, mode, least_kept, lines)
    return _Scanned(operand, lines)


def _largest_norm(lines: Array) -> float:
    return float(np.ldexp(np.sqrt(lines["squares"]), lines["width"] - NORM_BITS).max())


def _workspace(job: Job, planes: int, shape: tuple[int, int, int, int]) -> tuple[blocks.Block, list[Buffer]]:
    traits = job.device.traits
    limit = min(MOST_WORKSPACE, traits.memory // 8, traits.largest_buffer)
    while True:
        block = blocks.plan(planes, *shape, limit)
        try:
            return block, [job.device.buffer(size) for size in block.buffers]
        except DeviceMemoryError:
            if (limit := sum(block.buffers) // 2) < _LEAST_WORKSPACE:
                raise


def multiply(job: Job, a: Factor, b: Factor, mode: Mode, substrate: str, outs: list[Buffer]) -> Record:
    """Fills `outs`, and returns facts for the receipt. It stops if an integer does not fit: see `redone`.

    The host waits for the norms, which decide the moduli, and for each block's count of pending elements."""
    (matrices, m), n, k = a.starts.shape, b.starts.shape[1], a.terms
    ratio = float.fromhex("0x1.01p54") / max(k - 1, 1)  # fs_ozaki_fp64_ratio
    sides = _scan(job, a, mode, ratio), _scan(job, b, mode, ratio)
    found = [job.download(side.lines, x.starts.size, LINE) for side, x in zip(sides, (a, b), strict=True)]
    chosen = moduli.needed(substrate, math.prod(map(_largest_norm, found)))
    table, fp8 = job.upload(moduli.table(chosen)), substrate == "fp8"
    planes = len(chosen) * moduli.PRODUCTS[substrate]
    block, (*residues, sums, pending) = _workspace(job, planes, (matrices, m, k, n))
    corners = list(
        itertools.product(
            range(0, matrices, block.matrices), range(0, n, block.columns), range(0, m, block.rows)
        )
    )
    tally, redone = job.device.buffer(4), 0
    held: dict[int, tuple[int, int, int]] = {}

    def decompose(side: int, part: blocks.Block, corner: tuple[int, int, int]) -> None:
        if held.get(side) != corner:
            held[side], lines = corner, (part.rows, part.columns)[side]
            plane = part.matrices * lines * part.terms
            job.launch(
                "decompose",
                plane // (TILE * SPAN),
                *(*sides[side].operand, sides[side].lines, *corner),
                *(lines, part.terms, table, len(chosen), fp8, int(found[side]["width"].max())),
                *(residues[side], np.int64(plane // RUN)),
            )

    for matrix, column, row in corners:
        part = blocks.Block(
            planes, min(block.matrices, matrices - matrix), block.rows, block.columns, block.terms
        )
        for term in range(0, k, block.terms):
            if term:
                job.launch("fold", planes * part.elements // GROUP, sums, part.elements, table, fp8)
            decompose(0, part, (matrix, row, term))
            decompose(1, part, (matrix, column, term))
            job.multiply(substrate, part, residues[0], residues[1], sums, term > 0)
        results = matrix, row, column, part.rows, part.columns, mode, outs[0], outs[-1], pending
        job.queue.zero(tally)
        job.launch(
            "rebuild",
            part.elements // GROUP,
            *(sums, part.elements, table, len(chosen), fp8),
            *(sides[0].lines, sides[1].lines, m, n, np.float64(ratio), *results, tally),
        )
        redone += (count := int(job.download(tally, (), np.uint32)))
        if count and mode == Mode.INTEGERS:
            break
        if count:
            job.launch("redo", count, *sides[0].operand, *sides[1].operand, *results)
    job.queue.finish()
    return {
        "moduli": len(chosen),
        "narrow_multiply_adds": planes * matrices * m * k * n,
        "redone": redone,
        "blocks": len(corners),
        "workspace_bytes": sum(block.buffers),
    }
