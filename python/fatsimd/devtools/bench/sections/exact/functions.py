"""The section `exact`: the exact functions beside math.fsum, NumPy and SciPy."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fatsimd._errors import Error
from fatsimd.devtools.bench.markdown import missing_figures, ratio_cell, samples_cell, table
from fatsimd.devtools.bench.report import Record, paired_ratio
from fatsimd.devtools.bench.timing import Call, in_subprocess, interleave, median_seconds, wait_for_blas

if TYPE_CHECKING:
    from fatsimd.devtools.bench.sections.exact.cases import Case

_SAMPLE_LENGTH = 3  # times the seconds of a kernel's sample


def measure(threads: int, repetitions: int, seconds: float, shrink: int = 1) -> list[Record]:
    return list(in_subprocess("the exact functions", _measure_all, threads, repetitions, seconds, shrink))


def _measure_all(threads: int, repetitions: int, seconds: float, shrink: int) -> list[Record]:
    from fatsimd.devtools.bench.sections.exact.cases import cases  # it needs NumPy

    return [measure_case(case, threads, repetitions, seconds) for case in cases(shrink)]


def measure_case(case: "Case", threads: int, repetitions: int, seconds: float) -> Record:
    """Each implementation first runs once, and must give about the same result as fatsimd."""
    import numpy as np

    calls: dict[str, Call] = {"fatsimd": functools.partial(case.ours, threads=threads)}
    calls |= {label: call for label, call in case.peers.items() if call}
    results = {label: np.asarray(call()) for label, call in calls.items()}
    ours = results["fatsimd"]
    for label, result in results.items():
        if result.shape != ours.shape or not abs(result - ours).max() <= 1e-3 * abs(ours).max():
            raise Error(f"{case.name} of {case.shape}: {label} and fatsimd do not give the same result")
    length = _SAMPLE_LENGTH * seconds
    samplers = {label: functools.partial(median_seconds, call, length) for label, call in calls.items()}
    samples = interleave(samplers, repetitions, before_round=lambda: wait_for_blas(threads))
    row = {"name": case.name, "shape": case.shape, "threads": threads, "seconds": samples["fatsimd"]}
    return row | {"peers": {label: samples.get(label, []) for label in case.peers}}


def summarize(row: Record) -> Record:
    return {label: paired_ratio(theirs, row["seconds"]) for label, theirs in row["peers"].items() if theirs}


def tables(report: Record) -> Iterator[str]:
    rows, absent = [], []
    for row, ratios in zip(report["exact"], report["summary"]["exact"], strict=True):
        ours = [row["name"], row["shape"], row["threads"], samples_cell(row["seconds"], 1e-3)]
        for label, ratio in ratios.items():
            rows.append([*ours, label, samples_cell(row["peers"][label], 1e-3), ratio_cell(ratio)])
        absent += [(label, "it is not installed") for label in row["peers"] if label not in ratios]
    text = "Milliseconds. A ratio above 1 means that fatsimd is the faster. "
    text += "NumPy and SciPy round at every step."
    header = ["Function", "Shape", "Threads", "fatsimd", "Peer", "The peer's", "Ratio"]
    yield from table("Exact functions", text, header, rows)
    yield from missing_figures(absent)
