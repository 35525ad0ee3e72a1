"""The speeds that the audio compiler is to reach, and whether a report's samples reach them."""

import operator
from collections.abc import Iterator, Sequence

from fatsimd.core.statistics import mean_ratio_interval, percentile
from fatsimd.devtools.bench.report import Record

DEFAULT, FUSED, PLAIN, FAUST, NUMBA = "default", "fused C", "C -O2", "Faust", "numba"
TAIL = f"{DEFAULT}, on a tail"
BACK_ENDS = {DEFAULT: "vm", FUSED: "c"}
_OVER_PLAIN = {"filter_bank": {DEFAULT: 4, FUSED: 8}, "synthesizer": {DEFAULT: 3, FUSED: 5}}
_TESTS = {"at least": operator.ge, "over": operator.gt, "under": operator.lt}


def on_two_threads(label: str) -> str:
    return f"{label}, 2 threads"


def _speed(rows: Sequence[Record], ours: str, peer: str) -> float | None:
    """The geometric mean over the rows, unless a side is absent."""
    if not rows or any(label not in row["sides"] for row in rows for label in (ours, peer)):
        return None
    pairs = [(row["sides"][peer]["seconds"], row["sides"][ours]["seconds"], True) for row in rows]
    return mean_ratio_interval(pairs, 0.95).estimate


def _least(rows: Sequence[Record], ours: str, peer: str) -> float | None:
    speeds = [speed for row in rows if (speed := _speed([row], ours, peer))]
    return min(speeds) if len(speeds) == len(rows) > 0 else None


def _target(what: str, figure: float | None, test: str, bound: float) -> Record:
    met = None if figure is None else _TESTS[test](figure, bound)
    return {"what": what, "figure": figure, "target": f"{test} {bound:g}", "met": met}


def judge(rows: Sequence[Record]) -> Iterator[Record]:
    def entered(label: str) -> list[Record]:
        return [row for row in rows if label in row["sides"] or label in row["absent"]]

    for row in rows:
        for ours, bound in _OVER_PLAIN.get(row["name"], {}).items():
            yield _target(
                f"{row['name']}: {ours} over {PLAIN}", _speed([row], ours, PLAIN), "at least", bound
            )
    if not (examples := [row for row in rows if "passes" in row]):
        return
    for peer in "SciPy", "NumPy", "pedalboard":
        yield _target(f"{DEFAULT} over {peer}, worst job", _least(entered(peer), DEFAULT, peer), "over", 1)
    for peer in NUMBA, FAUST:
        yield _target(f"{FUSED} over {peer}, geometric mean", _speed(entered(peer), FUSED, peer), "over", 1)
        yield _target(
            f"{FUSED} over {peer}, worst example", _least(entered(peer), FUSED, peer), "at least", 0.8
        )
    for ours in BACK_ENDS:
        two = on_two_threads(ours)
        yield _target(f"synthesizer: {two} over 1", _speed(entered(two), two, ours), "at least", 1.6)
    yield _target(f"{TAIL} over signal, worst example", _least(entered(TAIL), TAIL, DEFAULT), "at least", 0.9)
    share = min(row["vector_share"] for row in examples)
    yield _target("% of operations as vectors, worst example", 100 * share, "over", 80)
    slowest = max(percentile(row["compile_seconds"], 50) for row in examples)
    yield _target("ms to compile, worst example", 1e3 * slowest, "under", 200)
