"""A product on a device: scan, then decompose, multiply, rebuild and redo each block."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fatsimd.exact.base.operands import Array
from fatsimd.exact.base.receipts import Record
from fatsimd.exact.gpu import blocks, moduli
from fatsimd.exact.gpu.kernels import GROUP, LINE, NORM_BITS, RUN, SPAN, TILE, Mode, Type
from fatsimd.exact.gpu.launcher import Launcher
from fatsimd.gpu.device import Buffer
from fatsimd.gpu.errors import DeviceMemoryError

MOST_WORKSPACE = 4 << 30
_LEAST_WORKSPACE = 32 << 20  # if memory is refused, the workspace is halved down to this


@dataclass(frozen=True)
class Factor:
    """An operand on the device, as lines of terms: the rows of A or the columns of B."""

    data: Buffer
    starts: Array  # [matrix][line], in bytes
    stride: int
    terms: int
    type: int


def factor(data: Buffer, like: Any, batch: tuple[int, ...], dtype: np.dtype[Any], *, is_b: bool) -> Factor:
    """`like` has the operand's shape, strides and type. Listing where each line starts allows any strides."""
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
    part_bytes = like.dtype.itemsize // 2 if kind == "c" else like.dtype.itemsize
    bits = part_bytes + sum(flag for flag, holds in flags.items() if holds)
    # A complex product is a real one with twice the terms, and with two lines for each column of B.
    starts = starts.repeat(2 if pairs and is_b else 1, axis=1)
    return Factor(data, starts, stride, 2 * terms if pairs else terms, bits)


@dataclass(frozen=True)
class _Scanned:
    operand: tuple[Any, ...]  # the kernels' OPERAND
    lines: Buffer  # a `struct line` for each
    count: int


def _scan(launcher: Launcher, x: Factor, mode: Mode, ratio: float) -> _Scanned:
    operand = x.data, launcher.queue.upload(x.starts), np.int64(x.stride), x.type, x.starts.shape[1], x.terms
    count, least_kept = x.starts.size, np.float64(ratio if mode == Mode.FP64 else math.inf)
    lines = launcher.device.buffer(count * LINE.itemsize)
    launcher.launch("scan", -(-count // TILE), *operand, count, mode, least_kept, lines)
    return _Scanned(operand, lines, count)


def _largest_norm(lines: Array) -> float:
    return float(np.ldexp(np.sqrt(lines["squares"]), lines["width"] - NORM_BITS).max())


def _workspace(
    launcher: Launcher, planes: int, shape: tuple[int, int, int, int]
) -> tuple[blocks.Block, list[Buffer]]:
    traits = launcher.device.traits
    limit = min(MOST_WORKSPACE, traits.memory // 8, traits.largest_buffer)
    while True:
        block = blocks.choose_block(planes, *shape, limit)
        try:
            return block, [launcher.device.buffer(size) for size in block.buffers]
        except DeviceMemoryError:
            if (limit := sum(block.buffers) // 2) < _LEAST_WORKSPACE:
                raise


def multiply(
    launcher: Launcher, a: Factor, b: Factor, mode: Mode, substrate: str, outs: list[Buffer]
) -> Record:
    """Fills `outs`, and returns facts for the receipt. With integers, `redone` > 0 means an overflow.

    The host waits for the norms, which decide the moduli, and for each block's count of pending elements."""
    (matrices, m), n, k = a.starts.shape, b.starts.shape[1], a.terms
    ratio = float.fromhex("0x1.01p54") / max(k - 1, 1)  # fs_ozaki_fp64_ratio
    sides = _scan(launcher, a, mode, ratio), _scan(launcher, b, mode, ratio)
    found = [launcher.queue.download(side.lines, side.count, LINE) for side in sides]
    chosen = moduli.needed(substrate, math.prod(map(_largest_norm, found)))
    table, fp8 = launcher.queue.upload(moduli.table(chosen)), substrate == "fp8"
    planes = len(chosen) * moduli.PRODUCTS[substrate]
    block, (*residues, sums, pending) = _workspace(launcher, planes, (matrices, m, k, n))
    starts = range(0, matrices, block.matrices), range(0, n, block.columns), range(0, m, block.rows)
    corners = list(itertools.product(*starts))
    pending_count, redone = launcher.device.buffer(4), 0
    held: dict[int, tuple[int, int, int]] = {}  # for A and B, the corner whose residues are in the workspace

    def decompose(side: int, part: blocks.Block, corner: tuple[int, int, int]) -> None:
        if held.get(side) != corner:
            held[side], lines = corner, (part.rows, part.columns)[side]
            plane = part.matrices * lines * part.terms
            launcher.launch(
                "decompose",
                plane // (TILE * SPAN),
                *(*sides[side].operand, sides[side].lines, *corner),
                *(lines, part.terms, table, len(chosen), fp8, int(found[side]["width"].max())),
                *(residues[side], np.int64(plane // RUN)),
            )

    for matrix, column, row in corners:
        part = replace(block, matrices=min(block.matrices, matrices - matrix))
        for term in range(0, k, block.terms):
            if term:
                launcher.launch("fold", planes * part.elements // GROUP, sums, part.elements, table, fp8)
            decompose(0, part, (matrix, row, term))
            decompose(1, part, (matrix, column, term))
            launcher.multiply(substrate, part, residues[0], residues[1], sums, term > 0)
        results = matrix, row, column, part.rows, part.columns, mode, outs[0], outs[-1], pending
        launcher.queue.zero(pending_count)
        launcher.launch(
            "rebuild",
            part.elements // GROUP,
            *(sums, part.elements, table, len(chosen), fp8),
            *(sides[0].lines, sides[1].lines, m, n, np.float64(ratio), *results, pending_count),
        )
        redone += (count := int(launcher.queue.download(pending_count, (), np.uint32)))
        if count and mode == Mode.INTEGERS:
            break
        if count:
            launcher.launch("redo", count, *sides[0].operand, *sides[1].operand, *results)
    launcher.queue.finish()
    return {
        "moduli": len(chosen),
        "narrow_multiply_adds": planes * matrices * m * k * n,
        "redone": redone,
        "blocks": len(corners),
        "workspace_bytes": sum(block.buffers),
    }
