"""The section `model`'s ratios and tables. All follow from the samples, so a merged report has them too."""

from collections import defaultdict
from collections.abc import Iterator

from fatsimd.core.receipt import unknown
from fatsimd.core.statistics import Ratio
from fatsimd.devtools.bench.markdown import missing_figures, number, ratio_cell, samples_cell, table
from fatsimd.devtools.bench.report import Record, mean_ratio

BETTER_PEER = "the better peer"
TESTS = ("prompt", "generation")
_MORE_CPU = 1.05  # less than this is within the noise of the process's clock
_PROFILE_FLOOR = 0.01
# Each field's heading, what to divide it by, and its format.
_COSTS = {
    "wall_seconds": ("Wall s", 1, ".3g"),
    "cpu_seconds": ("CPU s", 1, ".3g"),
    "cpu_percent": ("CPU %", 1, ".0f"),
    "cpu_seconds_per_token": ("CPU ms/token", 1e-3, ".3g"),
    "page_faults": ("Page faults", 1, ",.0f"),
    "storage_bytes_read": ("MB from storage", 1e6, ",.0f"),
    "instructions": ("G instructions", 1e9, ".3g"),
    "ipc": ("IPC", 1, ".2f"),
    "cache_misses": ("M cache misses", 1e6, ".3g"),
    "clock_mhz": ("MHz", 1, ",.0f"),
    "temperature_celsius": ("Celsius", 1, ".0f"),
    "energy_joules": ("Joules", 1, ".3g"),
}
_MEMORY = ("weight", "kv_cache", "scratch", "resident", "peak")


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
        where = {"model": label, "test": name, "tokens": tokens, "depth": depth}
        for threads, test in [run for run in others if run[0] > fewest]:
            speed = mean_ratio([(base["seconds"], test["seconds"], False)])
            cpu = test["cpu_seconds"] / base["cpu_seconds"] if base["cpu_seconds"] else None
            yield {
                **where,
                "threads": threads,
                "over_threads": fewest,
                **speed,
                **({"cpu_ratio": cpu} if cpu else unknown("cpu_ratio", "the process's clock is too coarse")),
                "lower_latency_cost_more_cpu": speed["ratio"] > 1 and (cpu or 0) > _MORE_CPU,
            }


def describe_test(name: str, tokens: int, depth: int) -> str:
    return f"{name.capitalize()}, {tokens:,} tokens" + (f", {depth:,} deep" if depth else "")


def _field_cell(record: Record, field: str, unit: float, format: str) -> str:
    return "-" if record.get(field) is None else f"{record[field] / unit:{format}}"


def _where(model: Record, name: str) -> list[object]:
    return [model["model"], model["threads"], describe_test(name, model[name]["tokens"], model["depth"])]


def _loop_note(report: Record) -> Iterator[str]:
    """Rows without "loop" come from fatsimd 0.1.0."""
    if any("loop" in model for model in report["models"]):
        older = sum("loop" not in model for model in report["models"])
        note = "fatsimd's times include its scheduler, sampling and detokenizing; llama-bench's do not."
        yield note + (f" {older} of the rows are older, and time only forward passes." if older else "")


def _means(report: Record) -> Iterator[str]:
    rows = []
    for mean in report["summary"]["means"]:
        test = describe_test(mean["test"], mean["tokens"], mean["depth"])
        rows.append([test, mean["against"], mean["cases"], ratio_cell(mean), f"{mean['worst']:.2f}"])
    return table("Against the peers", "", ["Test", "Against", "Cases", "Geometric mean", "Worst case"], rows)


def _speeds(report: Record) -> Iterator[str]:
    by_title = defaultdict(list)
    for model, name, test, ratios in tests_with_ratios(report):
        by_title[describe_test(name, test["tokens"], model["depth"])].append((model, test, ratios))
    for title, entries in by_title.items():
        labels = list(dict.fromkeys(label for _, test, _ in entries for label in test["peers"]))
        against = [*labels, BETTER_PEER] if any(BETTER_PEER in ratios for *_, ratios in entries) else labels
        rows = [
            [model["model"], model["threads"], len(test["seconds"])]
            + [samples_cell(test["tokens_per_second"]["samples"])]
            + [samples_cell(peer_speeds(test, label)) for label in labels]
            + [ratio_cell(ratios.get(label)) for label in against]
            for model, test, ratios in entries
        ]
        over = [f"Over {each}" for each in against]
        header = ["Model", "Threads", "Repetitions", "fatsimd", *labels, *over]
        yield from table(title, "Tokens per second.", header, rows)
        peers = [item for _, test, _ in entries for item in test["peers"].items() if not item[1]["seconds"]]
        yield from missing_figures((label, peer["seconds_reason"]) for label, peer in peers)


def _threads(report: Record) -> Iterator[str]:
    rows = (
        [
            row["model"],
            f"{row['threads']} over {row['over_threads']}",
            describe_test(row["test"], row["tokens"], row["depth"]),
            ratio_cell(row),
            _field_cell(row, "cpu_ratio", 1, ".2f"),
            "the lower latency cost more CPU" if row["lower_latency_cost_more_cpu"] else "",
        ]
        for row in report["summary"]["scaling"]
    )
    return table("Threads", "", ["Model", "Threads", "Test", "Speed", "CPU time", "Note"], rows)


def _latencies(report: Record) -> Iterator[str]:
    def percentiles(test: Record, field: str) -> str:
        return " / ".join(number(1e3 * test[field][key]) for key in ("p50", "p95")) if test else "-"

    def cells(model: Record) -> list[object]:
        prompt, generation = model.get("prompt", {}), model.get("generation", {})
        return [
            *(model[key] for key in ("model", "threads", "depth")),
            percentiles(prompt, "first_token_seconds"),
            _field_cell(prompt, "macs_per_second", 1e9, ".1f"),
            percentiles(generation, "token_seconds"),
            _field_cell(generation, "bytes_per_token", 1e6, ",.0f"),
            _field_cell(generation, "bytes_per_second", 1e9, ".1f"),
            _field_cell(generation, "share", 1, ".0%"),
            _field_cell(generation, "python_share", 1, ".1%"),
        ]

    header = ["Model", "Threads", "Depth", "First token", "Prompt GMAC/s", "Next token", "MB/token", "GB/s"]
    text = (
        "Latencies are p50 / p95 in milliseconds; the first token's is the prompt's time. Bytes are the\n"
        "packed weights and the cache that a generated token reads. Python's share is all of that token's\n"
        "time outside the kernels, in the loop of `model.generate`."
    )
    header += ["Of memory read", "Python"]
    return table("Latency and bandwidth", text, header, map(cells, report["models"]))


def _costs(report: Record) -> Iterator[str]:
    tests = list(tests_of(report))
    shown = [field for field in _COSTS if any(test[field] is not None for *_, test in tests)]
    rows = ([*_where(model, name), *(_cost(test, field) for field in shown)] for model, name, test in tests)
    header = ["Model", "Threads", "Test", *(_COSTS[field][0] for field in shown)]
    yield from table("Costs", "Means of one repetition.", header, rows)
    yield from missing_figures(
        (field, test[f"{field}_reason"]) for *_, test in tests for field in _COSTS if test[field] is None
    )


def _cost(costs: Record, field: str) -> str:
    _, unit, format = _COSTS[field]
    return _field_cell(costs, field, unit, format)


def _memory(report: Record) -> Iterator[str]:
    rows = (
        [model["model"], model["threads"], model["depth"]]
        + [_field_cell(model["memory"], f"{kind}_bytes", 1e6, ",.1f") for kind in _MEMORY]
        + [_cost(model["load"], field) for field in ("wall_seconds", "page_faults", "storage_bytes_read")]
        for model in report["models"]
    )
    header = ["Model", "Threads", "Depth", "Weights", "KV cache", "Scratch", "Resident", "Peak"]
    yield from table("Memory and loading", "MB.", [*header, "Load s", "Page faults", "From storage"], rows)
    reasons = [item for row in report["models"] for item in row["memory"].items() if "_reason" in item[0]]
    yield from missing_figures((key.removesuffix("_reason"), why) for key, why in reasons)


def _profiles(report: Record) -> Iterator[str]:
    rows = []
    for model, name, test in tests_of(report):
        shares = [f"{key} {share:.0%}" for key, share in test["profile"].items() if share >= _PROFILE_FLOOR]
        rows.append([*_where(model, name), ", ".join(shares)])
    text = f"Kernels that take at least {_PROFILE_FLOOR:.0%} of the time."
    return table("Profile", text, ["Model", "Threads", "Test", "Kernels"], rows)


def _flags(report: Record) -> Iterator[str]:
    rows = dict.fromkeys(
        (
            model["model"],
            describe_test(name, test["tokens"], model["depth"]),
            f"{label} {peer['commit'] or ''}".strip(),
            peer["flags"] or "none",
            "; ".join(f"{flags}: {number(speed)}" for flags, speed in peer["trial"].items()) or "-",
        )
        for model, name, test in tests_of(report)
        for label, peer in test["peers"].items()
        if peer["seconds"]
    )
    return table("The peers' flags", "", ["Model", "Test", "Peer", "Flags", "Trial, tokens per second"], rows)


RESULT_TABLES = _loop_note, _means, _speeds, _threads, _latencies, _costs, _memory
DETAIL_TABLES = _profiles, _flags
