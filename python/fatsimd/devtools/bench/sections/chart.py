"""A report as one SVG of bar charts."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fatsimd.devtools.bench.markdown import describe_machine, describe_threads, number
from fatsimd.devtools.bench.report import Record, spread
from fatsimd.devtools.bench.sections.llm import summary
from fatsimd.devtools.svg import COLOURS, document, text

# In pixels.
_PANEL_WIDTH, _MARGIN, _LABEL_WIDTH, _LONGEST_BAR, _BAR_HEIGHT, _GAP = 450, 16, 160, 170, 11, 9


class _Group(NamedTuple):
    label: str
    bars: dict[str, Record]  # the median and range of each series
    note: str = ""


class _Panel(NamedTuple):
    title: str
    subtitle: str
    groups: list[_Group]


def render_chart(report: Record) -> str | None:
    """The models' speeds; failing those the kernels', or the start-up. None if the report has none."""
    panels = _model_panels(report) or _kernel_panels(report) or _startup_panels(report)
    if not panels:
        return None
    series = dict.fromkeys(name for panel in panels for group in panel.groups for name in group.bars)
    colours = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(series)}
    parts, left = [], _MARGIN
    for name, colour in colours.items():
        parts.append(f'<rect x="{left}" y="16" width="11" height="11" fill="{colour}"/>')
        parts.append(text(left + 16, 26, name))
        left += 32 + 7 * len(name)
    top = 58
    for first in range(0, len(panels), 2):
        row = panels[first : first + 2]
        for column, panel in enumerate(row):
            parts += _draw(panel, _MARGIN + column * _PANEL_WIDTH, top, colours)
        top += 48 + max(sum(_BAR_HEIGHT * len(group.bars) + _GAP for group in panel.groups) for panel in row)
    caption = f"{describe_machine(report)}. Bars are medians; lines span the samples."
    parts.append(text(_MARGIN, top - 6, caption))
    return document("; ".join(panel.title for panel in panels), 2 * (_PANEL_WIDTH + _MARGIN), top + 10, parts)


def _model_panels(report: Record) -> list[_Panel]:
    groups: defaultdict[tuple[int, str, int], list[_Group]] = defaultdict(list)
    for model, name, test, ratios in summary.tests_with_ratios(report):
        bars = {"fatsimd": test["tokens_per_second"]}
        speeds = {label: summary.peer_speeds(test, label) for label in test["peers"]}
        bars |= {label: spread(samples) for label, samples in speeds.items() if samples}
        note = f"{min(each['ratio'] for each in ratios.values()):.2f}×" if ratios else ""
        label = f"{model['model'][-14:]}, {describe_threads(model['threads'])}"
        groups[model["depth"], name, test["tokens"]].append(_Group(label, bars, note))
    panels = []
    for depth, name, tokens in sorted(groups, key=lambda key: key[0]):
        subtitle, key = "Tokens per second", (depth, name, tokens)
        if means := [m for m in report["summary"]["means"] if (m["depth"], m["test"], m["tokens"]) == key]:
            mean = min(means, key=lambda m: (m["against"] != summary.BETTER_PEER, m["ratio"]))
            subtitle += f". Geometric mean {mean['ratio']:.2f}× {mean['against']}"
        panels.append(_Panel(summary.describe_test(name, tokens, depth), subtitle, groups[key]))
    return panels


def _kernel_panels(report: Record) -> list[_Panel]:
    panels: defaultdict[tuple[str, int, str], dict[str, _Group]] = defaultdict(dict)
    for row in report["kernels"]:
        if row["per_second"] and row["kernel"].startswith("matmul."):
            operation, _, isa = row["kernel"].rpartition(".")
            groups = panels[row["group"], row["threads"], row["unit"]]
            bar = spread([rate / 1e9 for rate in row["per_second"]["samples"]])
            groups.setdefault(operation, _Group(operation, {})).bars[isa] = bar
    return [
        _Panel(f"{name.capitalize()}, {describe_threads(threads)}", f"G{unit}/s", list(groups.values()))
        for (name, threads, unit), groups in panels.items()
    ]


def _startup_panels(report: Record) -> list[_Panel]:
    panels = []
    for state in ("warm", "cold"):
        groups = []
        for row in report["startup"]:
            programs = {"fatsimd": row, **row["peers"]}
            if bars := {label: spread(result[state]) for label, result in programs.items() if result[state]}:
                groups.append(_Group(row["model"][-22:], bars))
        if groups:
            panels.append(_Panel(f"Process start to first token, {state}", "Seconds; less is better", groups))
    return panels


def _draw(panel: _Panel, left: int, top: int, colours: dict[str, str]) -> Iterator[str]:
    yield text(left, top, panel.title, 'class="title"')
    yield text(left, top + 16, panel.subtitle)
    scale = _LONGEST_BAR / max(bar["most"] for group in panel.groups for bar in group.bars.values())
    axis, y = left + _LABEL_WIDTH, top + 28
    for group in panel.groups:
        middle = y + _BAR_HEIGHT * len(group.bars) // 2 + 3
        yield text(axis - 6, middle, group.label, 'text-anchor="end"')
        if group.note:
            yield text(axis + _LONGEST_BAR + 48, middle, group.note, 'class="strong"')
        for name, bar in group.bars.items():
            least, median, most = (scale * bar[key] for key in ("least", "median", "most"))
            size = f'width="{median:.1f}" height="{_BAR_HEIGHT - 1}"'
            yield f'<rect x="{axis}" y="{y}" {size} fill="{colours[name]}"/>'
            yield f'<path class="range" d="M{axis + least:.1f} {y + _BAR_HEIGHT // 2}H{axis + most:.1f}"/>'
            yield text(axis + round(most) + 4, y + _BAR_HEIGHT - 2, number(bar["median"]))
            y += _BAR_HEIGHT
        y += _GAP
