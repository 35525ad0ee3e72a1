"""A report as one SVG of rooflines, on logarithmic axes."""

import math
from collections.abc import Iterator

from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.svg import COLOURS, document, text
from fatsimd.devtools.tme.model import Device, Emulation, Figure, Kernel, emulated, native

_PANEL_WIDTH, _PANEL_HEIGHT, _WIDTH, _HEIGHT = 460, 330, 380, 240
_FIRST_POWER, _DECADES = -1, 4  # the axis of intensity goes from 0.1 to 1000
_STEPS = 160


def render_plot(report: Record) -> str:
    devices = report["devices"]
    parts: list[str] = []
    for index, device in enumerate(devices):
        parts += _panel(device, 60 + index % 2 * _PANEL_WIDTH, 44 + index // 2 * _PANEL_HEIGHT)
    size = min(len(devices), 2) * _PANEL_WIDTH + 10, math.ceil(len(devices) / 2) * _PANEL_HEIGHT + 10
    return document("Native and emulated float64 against intensity", *size, parts)


def _curves(row: Record) -> dict[str, list[float]]:
    """TFLOPS at each step of intensity. Of several emulations with one name, the last is drawn."""
    device = Device(row["name"], *(Figure(**row[name]) for name in ("float64", "narrow", "bandwidth")))
    intensities = [10 ** (_FIRST_POWER + _DECADES * step / _STEPS) for step in range(_STEPS + 1)]
    curves = {"native": [native(device, Kernel("", each, 1)).per_second / 1e12 for each in intensities]}
    for found in {found["name"]: found for found in row["emulations"]}.values():
        emulation = Emulation(*(found[name] for name in ("name", "alpha", "beta", "gamma", "overlaps")))
        kernels = (Kernel("", each, found["kernels"][0]["operations"]) for each in intensities)
        curves[f"{emulation.name}: α = {emulation.alpha:g}"] = [
            emulated(device, emulation, each).per_second / 1e12 for each in kernels
        ]
    return curves


def _panel(row: Record, left: int, top: int) -> Iterator[str]:
    curves = _curves(row)
    low = math.floor(math.log10(min(map(min, curves.values()))))
    high = math.floor(math.log10(max(map(max, curves.values())))) + 1

    def x_of(intensity: float) -> int:
        return left + round(_WIDTH * (math.log10(intensity) - _FIRST_POWER) / _DECADES)

    def y_of(tflops: float) -> float:
        return top + _HEIGHT * (high - math.log10(tflops)) / (high - low)

    yield text(left, top - 14, f"{row['name']} ({row['kind']}): TFLOPS of float64", 'class="title"')
    yield text(left + _WIDTH // 2, top + _HEIGHT + 32, "FLOP per byte", 'text-anchor="middle"')
    for tick in (10.0**power for power in range(_FIRST_POWER, _FIRST_POWER + _DECADES + 1)):
        yield f'<path class="range" opacity="0.15" d="M{x_of(tick)} {top}v{_HEIGHT}"/>'
        yield text(x_of(tick), top + _HEIGHT + 15, f"{tick:g}", 'text-anchor="middle"')
    for tick in (10.0**power for power in range(low, high + 1)):
        yield f'<path class="range" opacity="0.15" d="M{left} {y_of(tick):.1f}h{_WIDTH}"/>'
        yield text(left - 6, round(y_of(tick)) + 4, f"{tick:g}", 'text-anchor="end"')
    for index, (label, speeds) in enumerate(curves.items()):
        points = " ".join(
            f"{left + _WIDTH * step / _STEPS:.1f},{y_of(each):.1f}" for step, each in enumerate(speeds)
        )
        stroke, y = f'fill="none" stroke="{COLOURS[index]}" stroke-width="2"', top + 14 + 14 * index
        yield f'<polyline {stroke} points="{points}"/><path {stroke} d="M{left + 6} {y - 4}h14"/>'
        yield text(left + 25, y, label)
