"""What the compiler did to a program, in words and as a picture."""

import html
from collections import Counter, defaultdict
from pathlib import PurePath
from typing import NamedTuple

from fatsimd.core import events
from fatsimd.dsp import ir
from fatsimd.dsp.backends.steps import Step
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.ir import RECURRENCES
from fatsimd.dsp.passes.loops import Task, is_view, waits_for
from fatsimd.dsp.passes.tasks import loops_cost
from fatsimd.dsp.passes.templates import template

_CACHE_LINE = 64
_MOVES = "lanes", "line", "copy", "when", "rarely", "input", "output", "second", "probe"


class Width(NamedTuple):
    lanes: int  # of a vector that do useful work
    how: str


def _width(plan: Executable, task: Task, step: Step) -> Width:
    vector = plan.options.vector
    serial = step.kernel in ("interpret", *RECURRENCES) or (
        step.loop is not None and step.loop.kind == "framed"
    )
    if vector == 1:
        return Width(1, "scalar: the instruction set has no vectors")
    if step.kernel == "cascade":
        return Width(min(vector, step.width * step.words[0]), f"across {step.words[0]} sections")
    if step.kernel in ("shuffle", "lookup", "tap"):
        return Width(1, "scalar: each sample comes from its own address")
    if serial or task.tile == 1:
        why = "each sample needs the one before" if serial else "its feedback loop allows one frame at a time"
        return Width(min(vector, step.width), "across lanes" if step.width > 1 else f"scalar: {why}")
    return Width(
        min(vector, task.tile * step.width),
        "across frequencies" if step.kernel == "convolve" else "across time",
    )


def _operations(node: ir.Node) -> int:
    """The arithmetic that a node does for each frame."""
    if node.op in RECURRENCES or node.op == "cascade":
        shape = template("biquad" if node.op == "cascade" else node.op)
        count = sum(each.op in ir.ELEMENTWISE for each in shape.nodes) * (
            len(node.args) // 5 if node.op == "cascade" else 1
        )
    elif node.op == "fir":
        count = 2 * len(node.attr)
    elif node.op == "partitions":
        count = 10 * (node.attr[0].bit_length() - 1) + 8 * -(-len(node.attr[1]) // node.attr[0])
    else:
        count = 2 if node.op in ir.COMPOUNDS else 0 if node.op in (*_MOVES, "state") else 1
    return int(count * node.lanes)


def vector_share(plan: Executable) -> float:
    """Of the arithmetic that is done at every frame, the share that runs on two or more lanes at once."""
    counts = Counter[bool]()
    for task, steps in zip(plan.schedule.tasks[1:], plan.image.steps[1:], strict=True):
        for step in steps:
            for index in step.loop.nodes if step.loop else ():
                counts[_width(plan, task, step).lanes > 1] += _operations(plan.schedule.graph.nodes[index])
    return counts[True] / counts.total() if counts.total() else 1.0


def announce(plan: Executable) -> None:
    """One event for each way in which the plan's loops are vectorized, or are not."""
    places = defaultdict(list)
    for task, steps in zip(plan.schedule.tasks[1:], plan.image.steps[1:], strict=True):
        for step in steps:
            places[_width(plan, task, step)].append(_where(plan, step))
    for (lanes, how), wheres in places.items():
        events.emit(
            "vectorized" if lanes > 1 else "not_vectorized",
            f"{len(wheres)} audio loop(s) of width {lanes}, {how}",
            width=lanes,
            reason=how,
            loops=len(wheres),
            where=sorted(set(wheres) - {""}),
        )


def label(plan: Executable, step: Step) -> str:
    ops = (
        Counter(plan.schedule.graph.nodes[index].op for index in step.loop.nodes) if step.loop else Counter()
    )
    if step.kernel == "map" or "probe" in ops:
        return next(iter(ops), "copy")
    if step.kernel not in ("compiled", "interpret"):
        return step.kernel
    fused = [f"{count} {op}" for op, count in ops.items() if op in RECURRENCES]
    others = sum(count for op, count in ops.items() if op not in (*RECURRENCES, "second"))
    return f"{step.kernel} ({', '.join(fused + [f'{others} op' + 's' * (others > 1)] * bool(others))})"


def _where(plan: Executable, step: Step) -> str:
    return PurePath(plan.schedule.graph.nodes[step.loop.nodes[-1]].where).name if step.loop else ""


def _size(nbytes: float) -> str:
    return f"{nbytes / (1 << 20):.1f} MiB" if nbytes >= 1 << 20 else f"{nbytes / 1024:.1f} KiB"


def _streamed_bytes(plan: Executable) -> float:
    """For each frame, what is read or written in delays and spectra that do not fit the level 1 cache."""
    nodes, total = plan.schedule.graph.nodes, 0.0
    for step in (step for task in plan.image.steps for step in task):
        if step.kernel == "convolve" and 16 * step.words[0] * step.words[1] > plan.options.cache_bytes // 2:
            total += 16 * step.words[1]
    if plan.image.sizes.get("delays", 0) > plan.options.cache_bytes // 2:
        total += sum(4 * node.lanes for node in nodes if node.op in ("line", "delay", "tap"))
    return total


def explain(plan: Executable, inlined: set[str]) -> str:
    graph, options, image = plan.graph, plan.options, plan.image
    names = ", ".join(sorted(name for name in inlined if name[0] not in "<_")) or "one function"
    origin = f"from the calls of {names}" if inlined else "from a graph"
    lines = [
        f"{graph.channels} channel(s) in, {graph.output_channels} out, {graph.sample_rate:g} Hz, "
        f"latency {graph.latency}",
        f"back end {'c' if options.compiled else 'vm'} on {options.isa}, "
        f"{'fast' if options.fast else 'exact'} numerics",
        "",
        "Passes",
        f"  {'functions':<12} {'inline':<12} {len(graph.nodes)} nodes {origin}",
        *(f"  {report.group:<12} {report.name:<12} {report.note}" for report in plan.reports),
        "",
        f"Loops: {vector_share(plan):.0%} of the arithmetic runs as vectors",
    ]
    for number, (task, steps) in enumerate(zip(plan.schedule.tasks, image.steps, strict=True)):
        if not number:
            lines += [f"  control: {len(steps)} steps, which run only while a parameter moves"] * bool(steps)
            continue
        lines.append(
            f"  task {number}, stage {task.stage}: tiles of {task.tile} frames, "
            f"{_size(image.tile_bytes[number])}, "
            f"about {loops_cost(plan.schedule, task.loops):.0f} cycles a frame"
        )
        for step in steps:
            width = _width(plan, task, step)
            how = f"guards the next {step.skip}" if step.skip else f"width {width.lanes}, {width.how}"
            name, where = label(plan, step), _where(plan, step)
            lines.append(f"    {name:<32} {step.width:>2} lane(s)  {how:<34} {where}".rstrip())
    sizes = ", ".join(f"{purpose} {_size(nbytes)}" for purpose, nbytes in image.sizes.items() if nbytes)
    lines += [
        "",
        f"Working set: {_size(sum(image.sizes.values()))} ({sizes})",
        f"  the largest task takes {_size(max(image.tile_bytes[1:]))} of a level 1 cache of "
        f"{_size(options.cache_bytes)}",
        f"  estimated level 1 misses: {_streamed_bytes(plan) / _CACHE_LINE:.2f} a frame, all in sequence",
    ]
    return "\n".join(lines)


_BOX, _GAP = (210, 44), (14, 26)
_COLOURS = {"across time": "#d8ecff", "across lanes": "#d9f5dc", "scalar": "#ffe0d6"}


def picture(plan: Executable) -> str:
    """SVG: a box for each step of the audio, below those that it waits for. Feedback is dashed."""
    schedule, nodes = plan.schedule, plan.schedule.graph.nodes
    rows: defaultdict[int, list[tuple[int, Step]]] = defaultdict(list)
    spot: dict[int, tuple[int, int]] = {}  # of each node's step: its row and column
    for number, steps in enumerate(plan.image.steps):
        for step in steps if number else ():
            if members := step.loop.nodes if step.loop else ():
                needs = [
                    spot[arg][0] for index in members for arg in waits_for(schedule, index) if arg in spot
                ]
                row = max(needs, default=-1) + 1
                spot.update(dict.fromkeys(members, (row, len(rows[row]))))
                rows[row].append((number, step))
    columns = max(map(len, rows.values()))

    def corner(row: int, column: int) -> tuple[float, float]:
        return _GAP[0] + (column + (columns - len(rows[row])) / 2) * (_BOX[0] + _GAP[0]), _GAP[1] + row * (
            _BOX[1] + _GAP[1]
        )

    edges = {
        (spot[arg], spot[index])
        for index in spot
        if not is_view(nodes[index])
        for arg in waits_for(schedule, index, in_tile=False)
        if arg in spot and spot[arg] != spot[index]
    }
    width, height = columns * (_BOX[0] + _GAP[0]) + _GAP[0], len(rows) * (_BOX[1] + _GAP[1]) + _GAP[1]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        f'font-size="11" text-anchor="middle"><rect width="{width}" height="{height}" fill="white"/>'
    ]
    for source, sink in sorted(edges):
        (x1, y1), (x2, y2) = corner(*source), corner(*sink)
        x1, y1, x2 = x1 + _BOX[0] / 2, y1 + _BOX[1], x2 + _BOX[0] / 2
        back = source[0] >= sink[0]
        bend, dashes = (_BOX[0], ' stroke-dasharray="4 3"') if back else (0, "")
        parts.append(
            f'<path d="M{x1} {y1}C{x1 + bend} {y1 + 20} {x2 + bend} {y2 - 20} {x2} {y2}" '
            f'fill="none" stroke="#667"{dashes}/>'
        )
    for row, boxes in rows.items():
        for column, (number, step) in enumerate(boxes):
            (x, y), used = corner(row, column), _width(plan, schedule.tasks[number], step)
            how = used.how.partition(":")[0]
            texts = f"{label(plan, step)} × {step.width}", f"task {number}, {how}", _where(plan, step)
            colour = _COLOURS.get(how, "#f3ebff")
            parts.append(
                f'<rect x="{x}" y="{y}" width="{_BOX[0]}" height="{_BOX[1]}" '
                f'rx="6" fill="{colour}" stroke="#667"/>'
            )
            parts += [
                f'<text x="{x + _BOX[0] / 2}" y="{y + 13 * line}">{html.escape(text)}</text>'
                for line, text in enumerate(texts, 1)
            ]
    return "\n".join([*parts, "</svg>\n"])
