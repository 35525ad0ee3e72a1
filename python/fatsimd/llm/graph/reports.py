"""Arithmetic on the reports of runs, which count the calls and the time of each kernel."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fatsimd import _native

Report = dict[str, Any]
Snapshot = Callable[[], Report]  # gives a report as it stood when the snapshot was taken

_COUNTERS = {"calls", "nanoseconds"}


def snapshot(runs: Iterable[_native.Run], earlier: Sequence[Report] = ()) -> Snapshot:
    """The sum of the runs' reports and `earlier`. They are only parsed if it is read, which most are not."""
    texts = [run.report_text() for run in runs]
    return lambda: summed([*earlier, *map(json.loads, texts)])


def summed(reports: Sequence[Report]) -> Report:
    """The reports of runs that took turns at the same work, as if one run had done it all."""
    if len(reports) == 1:
        return reports[0]
    lines: dict[tuple[str, ...], Report] = {}
    for line in (line for report in reports for line in report["kernels"]):
        lines[_key(line)] = _add(line, lines.get(_key(line), {}), 1)
    return max(reports, key=lambda report: report["batch"]) | {"kernels": list(lines.values())}


def since(before: Iterable[Report], after: Iterable[Report]) -> list[Report]:
    """The reports `after`, with only the calls that were made after `before`."""
    earlier = {_key(line): line for report in before for line in report["kernels"]}

    def new_calls(report: Report) -> list[Report]:
        lines = (_add(line, earlier.get(_key(line), {}), -1) for line in report["kernels"])
        return [line for line in lines if line["calls"] > 0]

    return [report | {"kernels": new_calls(report)} for report in after]


def _key(line: Report) -> tuple[str, ...]:
    return line["shape"], line["requested"], line["effective"], line["reason"]


def _add(line: Report, other: Report, sign: int) -> Report:
    return line | {name: line[name] + sign * other.get(name, 0) for name in _COUNTERS & line.keys()}
