"""Ratios and their intervals. All are derived from a report's samples, so a merged report has them too."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fatsimd.core.receipt import unknown
from fatsimd.core.statistics import mean_ratio_interval, percentile
from fatsimd.devtools.bench.audio.targets import BACK_ENDS, judge
from fatsimd.devtools.bench.limits import assign_shares
from fatsimd.devtools.bench.report import Record

CONFIDENCE = 0.95
BETTER_PEER = "the better peer"
TESTS = ("prompt", "generation")
_MORE_CPU = 1.05  # less than this is within the noise of the process's clock

_Ratio = tuple[Sequence[float], Sequence[float], bool]


def conclude(report: Record) -> None:
    """Adds, or renews, all that follows from the samples."""
    assign_shares(report)
    report["summary"] = _summary(report)


def _summary(report: Record) -> Record:
    """A ratio above 1 means that fatsimd is the faster."""
    cases, groups = [], defaultdict(list)
    for model, name, test in tests_of(report):
        ratios = _against_peers(test)
        where = {"test": name, "tokens": test["tokens"], "depth": model["depth"]}
        for label, ratio in ratios.items():
            groups[name, test["tokens"], model["depth"], label].append(ratio)
        if test["peers"]:
            intervals = {label: _interval([ratio]) for label, ratio in ratios.items()}
            cases.append({"model": model["model"], "threads": model["threads"], **where, "ratios": intervals})
    means = [
        {"test": name, "tokens": tokens, "depth": depth, "against": label, "cases": len(ratios)}
        | _interval(ratios)
        | {"worst": min(_interval([ratio])["ratio"] for ratio in ratios)}
        for (name, tokens, depth, label), ratios in groups.items()
    ]
    blas = [_interval([(row["blas_seconds"], row["seconds"], True)]) for row in report["blas"]]
    return {
        "confidence": CONFIDENCE,
        "means": means,
        "cases": cases,
        "scaling": list(_scaling(report)),
        "blas": blas,
        "exact": [
            {
                label: _interval([(seconds, row["seconds"], True)])
                for label, seconds in row["peers"].items()
                if seconds
            }
            for row in report["exact"]
        ],
        "exact_matmul": [
            {
                label: _interval([(peer["seconds"], row["seconds"], True)])
                for label, peer in row["peers"].items()
                if peer["seconds"]
            }
            for row in report["exact_matmul"]
        ],
        "dsp": list(map(_audio, report["dsp"])),
        "dsp_targets": list(judge(report["dsp"])),
        "serving": list(map(_serving, report["serving"])),
    }


def tests_of(report: Record) -> Iterator[tuple[Record, str, Record]]:
    for name in TESTS:
        for model in sorted(report["models"], key=lambda model: model["depth"]):
            if name in model:
                yield model, name, model[name]


def _against_peers(test: Record) -> dict[str, _Ratio]:
    ratios: dict[str, _Ratio] = {
        label: (peer["seconds"], test["seconds"], peer["paired"])
        for label, peer in test["peers"].items()
        if peer["seconds"]
    }
    if len(ratios) == len(test["peers"]) > 1:  # a peer without a figure might have been the better one
        ratios[BETTER_PEER] = min(ratios.values(), key=lambda ratio: _interval([ratio])["ratio"])
    return ratios


def _interval(ratios: Sequence[_Ratio]) -> Record:
    found = mean_ratio_interval(ratios, CONFIDENCE)
    if math.isinf(found.high):
        return {"ratio": found.estimate, **unknown("interval", "it takes at least two repetitions")}
    return {"ratio": found.estimate, "interval": [found.low, found.high]}


def _audio(row: Record) -> Record:
    """Each back end against every other side, and each pass's worth. That is from medians, since one
    interruption is many times one of its short samples."""
    seconds = {label: side["seconds"] for label, side in row["sides"].items()}
    return {
        "ratios": {
            label: {
                ours: _interval([(theirs, seconds[ours], True)])
                for ours in BACK_ENDS
                if ours in seconds and not label.startswith(tuple(BACK_ENDS))
            }
            for label, theirs in seconds.items()
        },
        "passes": {
            label: {
                name: percentile(pair["without"], 50) / percentile(pair["with"], 50)
                for name, pair in passes.items()
            }
            for label, passes in row.get("passes", {}).items()
        },
    }


def _serving(row: Record) -> Record:
    """For each side: eight streams against its one, and fatsimd against it."""
    ours, found = row["sides"]["fatsimd"], {}
    for label, side in row["sides"].items():
        found[label] = {
            name: {"gain": _interval([(side["8"][name], side["1"][name], True)])}
            | {
                streams: _interval([(ours[streams][name], side[streams][name], True)])
                for streams in ("1", "8")
                if side is not ours
            }
            for name in ("generation", "end_to_end")
        }
    return found


def _scaling(report: Record) -> Iterator[Record]:
    """Each thread count against the fewest that were measured on the same work."""
    alike = defaultdict(list)
    for model, name, test in tests_of(report):
        alike[model["model"], name, test["tokens"], model["depth"], model["kv_cache"]].append(
            (model["threads"], test)
        )
    for (label, name, tokens, depth, _), runs in alike.items():
        (fewest, base), *others = sorted(runs, key=lambda run: run[0])
        for threads, test in [run for run in others if run[0] > fewest]:
            speed = _interval([(base["seconds"], test["seconds"], False)])
            cpu = test["cpu_seconds"] / base["cpu_seconds"] if base["cpu_seconds"] else None
            yield {
                "model": label,
                "test": name,
                "tokens": tokens,
                "depth": depth,
                "threads": threads,
                "over_threads": fewest,
                **speed,
                **({"cpu_ratio": cpu} if cpu else unknown("cpu_ratio", "the process's clock is too coarse")),
                "lower_latency_cost_more_cpu": speed["ratio"] > 1 and (cpu or 0) > _MORE_CPU,
            }
