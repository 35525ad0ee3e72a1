"""Ratios for the section `model`. All follow from a report's samples, so a merged report has them too."""

from collections import defaultdict
from collections.abc import Iterator

from fatsimd.core.receipt import unknown
from fatsimd.devtools.bench.report import Ratio, Record, mean_ratio

BETTER_PEER = "the better peer"
TESTS = ("prompt", "generation")
_MORE_CPU = 1.05  # less than this is within the noise of the process's clock


def tests_of(report: Record) -> Iterator[tuple[Record, str, Record]]:
    """Yields each model's row, with the name and the results of each of its tests."""
    for name in TESTS:
        for model in sorted(report["models"], key=lambda model: model["depth"]):
            if name in model:
                yield model, name, model[name]


def tests_with_ratios(report: Record) -> Iterator[tuple[Record, str, Record, Record]]:
    """As `tests_of`, and with each test's ratios from the summary, by peer."""
    cases = iter(report["summary"]["cases"])
    for model, name, test in tests_of(report):
        yield model, name, test, next(cases)["ratios"] if test["peers"] else {}


def peer_speeds(test: Record, label: str) -> list[float]:
    """Samples of tokens per second. There are none if that peer was not measured."""
    return [test["tokens"] / seconds for seconds in test["peers"].get(label, {}).get("seconds") or ()]


def summarize(report: Record) -> Record:
    """A ratio above 1 means that fatsimd is the faster."""
    cases, groups = [], defaultdict(list)
    for model, name, test in tests_of(report):
        ratios = _against_peers(test)
        where = {"test": name, "tokens": test["tokens"], "depth": model["depth"]}
        for label, ratio in ratios.items():
            groups[name, test["tokens"], model["depth"], label].append(ratio)
        if test["peers"]:
            intervals = {label: mean_ratio([ratio]) for label, ratio in ratios.items()}
            cases.append({"model": model["model"], "threads": model["threads"], **where, "ratios": intervals})
    means = [
        {"test": name, "tokens": tokens, "depth": depth, "against": label, "cases": len(ratios)}
        | mean_ratio(ratios)
        | {"worst": min(mean_ratio([ratio])["ratio"] for ratio in ratios)}
        for (name, tokens, depth, label), ratios in groups.items()
    ]
    return {"means": means, "cases": cases, "scaling": list(_scaling(report))}


def _against_peers(test: Record) -> dict[str, Ratio]:
    ratios: dict[str, Ratio] = {
        label: (peer["seconds"], test["seconds"], peer["paired"])
        for label, peer in test["peers"].items()
        if peer["seconds"]
    }
    if len(ratios) == len(test["peers"]) > 1:  # a peer without a figure might have been the better one
        ratios[BETTER_PEER] = min(ratios.values(), key=lambda ratio: mean_ratio([ratio])["ratio"])
    return ratios


def _scaling(report: Record) -> Iterator[Record]:
    """Each thread count against the fewest that were measured on the same work."""
    alike = defaultdict(list)
    for model, name, test in tests_of(report):
        work = model["model"], name, test["tokens"], model["depth"], model["kv_cache"]
        alike[work].append((model["threads"], test))
    for (label, name, tokens, depth, _), runs in alike.items():
        (fewest, base), *others = sorted(runs, key=lambda run: run[0])
        for threads, test in [run for run in others if run[0] > fewest]:
            speed = mean_ratio([(base["seconds"], test["seconds"], False)])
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
