"""A report as Markdown, with its columns aligned so that it also reads in a terminal."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fatsimd.devtools.bench.audio.targets import BACK_ENDS
from fatsimd.devtools.bench.report import Record, spread
from fatsimd.devtools.bench.summary import BETTER_PEER, tests_of

_PROFILE_FLOOR = 0.01
# A heading, the field, what to divide it by, and the format.
_COSTS = (
    ("Wall s", "wall_seconds", 1, ".3g"),
    ("CPU s", "cpu_seconds", 1, ".3g"),
    ("CPU %", "cpu_percent", 1, ".0f"),
    ("CPU ms/token", "cpu_seconds_per_token", 1e-3, ".3g"),
    ("Page faults", "page_faults", 1, ",.0f"),
    ("MB from storage", "storage_bytes_read", 1e6, ",.0f"),
    ("G instructions", "instructions", 1e9, ".3g"),
    ("IPC", "ipc", 1, ".2f"),
    ("M cache misses", "cache_misses", 1e6, ".3g"),
    ("MHz", "clock_mhz", 1, ",.0f"),
    ("Celsius", "temperature_celsius", 1, ".0f"),
    ("Joules", "energy_joules", 1, ".3g"),
)
_MEMORY = ("weight", "kv_cache", "scratch", "resident", "peak")
_LIMITS = {"float32": "float32 peak", "int8": "int8 peak", "cache": "cache read", "memory": "memory read"}


def render_markdown(report: Record, chart: str | None = None) -> str:
    """`report` has its summary. `chart` is the name of a file to show."""
    blocks = [
        *_heading(report),
        *([f"![A chart of the tables below]({chart})"] if chart else []),
        *_means(report),
        *_speeds(report),
        *_scaling(report),
        *_latencies(report),
        *_costs(report),
        *_startup(report),
        *_serving(report),
        *_profiles(report),
        *_flags(report),
        *_limits(report),
        *_blas(report),
        *_exact(report),
        *_audio(report),
        *_audio_compiler(report),
        *_exact_matmul(report),
        *_kernels(report),
    ]
    return "\n\n".join(blocks) + "\n"


def describe_test(name: str, tokens: int, depth: int) -> str:
    return f"{name.capitalize()}, {tokens:,} tokens" + (f", {depth:,} deep" if depth else "")


def describe_machine(report: Record) -> str:
    return "{cpu}, {cpus} CPUs, {isa}, {system}".format(**report["machine"])


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def _section(title: str, text: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Nothing, if there are no rows."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    if len(cells) > 1:
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        yield from filter(None, (f"## {title}", text))
        yield "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _absences(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """From what is missing and why."""
    by_reason: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for what, reason in pairs:
        by_reason[reason][what] = None
    if by_reason:
        yield "\n".join(f"- No figure for {', '.join(what)}: {reason}." for reason, what in by_reason.items())


def _ratio(found: Record | None) -> str:
    if not found:
        return "-"
    return f"{found['ratio']:.2f}" + (
        " [{:.2f}, {:.2f}]".format(*found["interval"]) if found["interval"] else ""
    )


def _spread(found: Record, unit: float = 1) -> str:
    median, least, most = (number(found[key] / unit) for key in ("median", "least", "most"))
    return f"{median} ({least}-{most})" if len(found["samples"]) > 1 else median


def _value(record: Record, field: str, unit: float, format: str) -> str:
    return "-" if record.get(field) is None else f"{record[field] / unit:{format}}"


def _where(model: Record, name: str) -> list[object]:
    return [model["model"], model["threads"], describe_test(name, model[name]["tokens"], model["depth"])]


def _heading(report: Record) -> Iterator[str]:
    builds = dict.fromkeys(
        f"fatsimd {build['version']} ({(build['commit'] or 'unknown commit')[:14]}"
        f"{', modified' * str(build['commit']).endswith('dirty')}, {build['compiler']})"
        for build in (run["build"] for run in report["runs"])
    )
    days = dict.fromkeys(run["started"][:10] for run in report["runs"])
    yield "# fatsimd bench"
    yield f"{describe_machine(report)}. {', '.join(builds)}, on {', '.join(days)}."
    yield (
        "A figure is a median, with the least and the most of its samples in parentheses. A ratio is a\n"
        f"geometric mean with its {report['summary']['confidence']:.0%} confidence interval; "
        "above 1, fatsimd is the faster."
    )


def _means(report: Record) -> Iterator[str]:
    rows = (
        [
            describe_test(m["test"], m["tokens"], m["depth"]),
            m["against"],
            m["cases"],
            _ratio(m),
            f"{m['worst']:.2f}",
        ]
        for m in report["summary"]["means"]
    )
    yield from _section(
        "Against the peers", "", ["Test", "Against", "Cases", "Geometric mean", "Worst case"], rows
    )


def _speeds(report: Record) -> Iterator[str]:
    tables: defaultdict[str, list[tuple[Record, Record, Record]]] = defaultdict(list)
    cases = iter(report["summary"]["cases"])
    for model, name, test in tests_of(report):
        ratios = next(cases)["ratios"] if test["peers"] else {}
        tables[describe_test(name, test["tokens"], model["depth"])].append((model, test, ratios))
    for title, entries in tables.items():
        labels = list(dict.fromkeys(label for _, test, _ in entries for label in test["peers"]))
        against = labels + [BETTER_PEER] * any(BETTER_PEER in ratios for *_, ratios in entries)
        rows = [
            [model["model"], model["threads"], len(test["seconds"]), _spread(test["tokens_per_second"])]
            + [_peer_speed(test, label) for label in labels]
            + [_ratio(ratios.get(label)) for label in against]
            for model, test, ratios in entries
        ]
        header = [
            "Model",
            "Threads",
            "Repetitions",
            "fatsimd",
            *labels,
            *(f"Over {label}" for label in against),
        ]
        yield from _section(title, "Tokens per second.", header, rows)
        peers = (item for _, test, _ in entries for item in test["peers"].items())
        yield from _absences((label, peer["seconds_reason"]) for label, peer in peers if not peer["seconds"])


def _peer_speed(test: Record, label: str) -> str:
    seconds = test["peers"].get(label, {}).get("seconds")
    return _spread(spread([test["tokens"] / each for each in seconds])) if seconds else "-"


def _scaling(report: Record) -> Iterator[str]:
    rows = (
        [
            row["model"],
            f"{row['threads']} over {row['over_threads']}",
            describe_test(row["test"], row["tokens"], row["depth"]),
            _ratio(row),
            _value(row, "cpu_ratio", 1, ".2f"),
            "the lower latency cost more CPU" * row["lower_latency_cost_more_cpu"],
        ]
        for row in report["summary"]["scaling"]
    )
    yield from _section("Threads", "", ["Model", "Threads", "Test", "Speed", "CPU time", "Note"], rows)


def _latencies(report: Record) -> Iterator[str]:
    def percentiles(test: Record, field: str) -> str:
        return " / ".join(number(1e3 * test[field][key]) for key in ("p50", "p95")) if test else "-"

    def cells(model: Record) -> list[object]:
        prompt, generation = model.get("prompt", {}), model.get("generation", {})
        return [
            *(model[key] for key in ("model", "threads", "depth")),
            percentiles(prompt, "first_token_seconds"),
            _value(prompt, "macs_per_second", 1e9, ".1f"),
            percentiles(generation, "token_seconds"),
            _value(generation, "bytes_per_token", 1e6, ",.0f"),
            _value(generation, "bytes_per_second", 1e9, ".1f"),
            _value(generation, "share", 1, ".0%"),
            _value(generation, "python_share", 1, ".1%"),
        ]

    header = ["Model", "Threads", "Depth", "First token", "Prompt GMAC/s", "Next token", "MB/token", "GB/s"]
    text = (
        "Latencies are p50 / p95 in milliseconds; the first token's is the prompt's time. Bytes are the\n"
        "packed weights and the cache that a generated token reads. Python's share is all of that token's\n"
        "time outside the kernels, in the loop of `model.generate`."
    )
    yield from _section(
        "Latency and bandwidth", text, [*header, "Of memory read", "Python"], map(cells, report["models"])
    )


def _costs(report: Record) -> Iterator[str]:
    tests = list(tests_of(report))
    shown = [column for column in _COSTS if any(test[column[1]] is not None for *_, test in tests)]
    rows = (
        [*_where(model, name), *(_value(test, *column[1:]) for column in shown)]
        for model, name, test in tests
    )
    header = ["Model", "Threads", "Test", *(column[0] for column in shown)]
    yield from _section("Costs", "Means of one repetition.", header, rows)
    yield from _absences(
        (field, test[f"{field}_reason"])
        for *_, test in tests
        for _, field, *_ in _COSTS
        if test[field] is None
    )
    rows = (
        [model["model"], model["threads"], model["depth"]]
        + [_value(model["memory"], f"{kind}_bytes", 1e6, ",.1f") for kind in _MEMORY]
        + [_value(model["load"], *column[1:]) for column in (_COSTS[0], _COSTS[4], _COSTS[5])]
        for model in report["models"]
    )
    header = ["Model", "Threads", "Depth", "Weights", "KV cache", "Scratch", "Resident", "Peak"]
    yield from _section("Memory and loading", "MB.", [*header, "Load s", "Page faults", "From storage"], rows)
    memories = (item for model in report["models"] for item in model["memory"].items())
    yield from _absences(
        (key.removesuffix("_reason"), value) for key, value in memories if key.endswith("_reason")
    )


def _startup(report: Record) -> Iterator[str]:
    def seconds(samples: list[float] | None) -> str:
        return _spread(spread(samples), 1e-3) if samples else "-"

    rows, absent = [], []
    for row in report["startup"]:
        ours = {"fatsimd": row, "fatsimd --cache-packed": {"warm": row["packed"]}}
        for label, side in {**ours, **row["peers"], "Python alone": {"warm": row["python"]}}.items():
            rows.append(
                [row["model"], row["threads"], label, seconds(side["warm"]), seconds(side.get("cold"))]
            )
            absent += [
                (f"{label} {state}", why)
                for state in ("warm", "cold")
                if (why := side.get(f"{state}_reason"))
            ]
    text = (
        "Milliseconds, with a prompt of one word. Cold is with the model's files dropped from the page cache."
    )
    yield from _section(
        "Process start to first token", text, ["Model", "Threads", "Program", "Warm", "Cold"], rows
    )
    yield from _absences(absent)


def _serving(report: Record) -> Iterator[str]:
    speeds, answers = [], []
    for row, ratios in zip(report["serving"], report["summary"]["serving"], strict=True):
        for label, side in row["sides"].items():
            where = [row["model"], row["threads"], " ".join([label, *side.get("flags", ())])]
            for name, title in ("generation", "Generation"), ("end_to_end", "End to end"):
                rates = [_spread(spread(side[streams][name])) for streams in ("1", "8")]
                found = [_ratio(ratios[label][name].get(key)) for key in ("gain", "1", "8")]
                speeds.append([*where, f"{title}, {row['generation_tokens']} tokens", *rates, *found])
            prompts = f"{min(side['prompt_tokens'])}-{max(side['prompt_tokens'])}"
            rerun = f"{max(side['1']['uncached'] + side['8']['uncached']):.0f}"
            answers.append([*where, prompts, rerun, side["changed_together"], side["changed_cached"]])
    where = ["Model", "Threads", "Server"]
    text = (
        "Generated tokens per second of all streams together, from the first request to the last byte. "
        "End to end the prompts are new; for generation they are in the server's cache."
    )
    header = [*where, "Test", "1 stream", "8 streams", "8 over 1", "fatsimd over it, 1", "fatsimd over it, 8"]
    yield from _section("Serving over HTTP", text, header, speeds)
    text = "How many of 8 greedy answers differ from the answer to the same request alone."
    header = [*where, "Prompt tokens", "Run again if cached", "Together", "Together and cached"]
    yield from _section("Answers that changed", text, header, answers)


def _profiles(report: Record) -> Iterator[str]:
    rows = (
        [
            *_where(model, name),
            ", ".join(f"{k} {v:.0%}" for k, v in test["profile"].items() if v >= _PROFILE_FLOOR),
        ]
        for model, name, test in tests_of(report)
    )
    text = f"Kernels that take at least {_PROFILE_FLOOR:.0%} of the time."
    yield from _section("Profile", text, ["Model", "Threads", "Test", "Kernels"], rows)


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
    yield from _section(
        "The peers' flags", "", ["Model", "Test", "Peer", "Flags", "Trial, tokens per second"], rows
    )


def _limits(report: Record) -> Iterator[str]:
    text = "A share of more than 100% means that the data stayed in a cache, or that the machine was busy."
    rows = (
        [
            _LIMITS[row["name"]],
            row["isa"],
            row["threads"],
            f"{number(row['per_second'] / 1e9)} G{row['unit']}/s",
        ]
        for row in report["limits"]
    )
    yield from _section(
        "The machine's limits", text, ["Limit", "Instruction set", "Threads", "Best pass"], rows
    )


def _blas(report: Record) -> Iterator[str]:
    def rate(row: Record, field: str) -> str:
        return _spread(spread([row["size"] ** 3 / seconds for seconds in row[field]]), 1e9)

    rows = (
        [
            row["size"],
            row["threads"],
            rate(row, "seconds"),
            rate(row, "blas_seconds"),
            _ratio(ratio),
            row["blas"],
        ]
        for row, ratio in zip(report["blas"], report["summary"]["blas"], strict=True)
    )
    header = ["Size", "Threads", "fatsimd", "NumPy", "Ratio", "BLAS"]
    yield from _section(
        "Square float32 products", "GMAC/s, with fatsimd's weights packed beforehand.", header, rows
    )


def _exact(report: Record) -> Iterator[str]:
    rows = (
        [
            *(row[key] for key in ("name", "shape", "threads")),
            _spread(spread(row["seconds"]), 1e-3),
            label,
            _spread(spread(row["peers"][label]), 1e-3),
            _ratio(ratio),
        ]
        for row, ratios in zip(report["exact"], report["summary"]["exact"], strict=True)
        for label, ratio in ratios.items()
    )
    text = (
        "Milliseconds. A ratio above 1 means that fatsimd is the faster. NumPy and SciPy round at every step."
    )
    header = ["Function", "Shape", "Threads", "fatsimd", "Peer", "The peer's", "Ratio"]
    yield from _section("Exact functions", text, header, rows)
    yield from _absences(
        (label, "it is not installed")
        for row in report["exact"]
        for label, seconds in row["peers"].items()
        if not seconds
    )


def _exact_matmul(report: Record) -> Iterator[str]:
    races, costs, absent = [], [], []
    for row, ratios in zip(report["exact_matmul"], report["summary"]["exact_matmul"], strict=True):
        where, facts = [row["case"], row["size"], row["threads"]], row["details"]
        for label, peer in row["peers"].items():
            if not peer["seconds"]:
                absent.append((label, peer["seconds_reason"]))
                continue
            name = f"{label}, {peer['version']}" + f", from {peer['rows']} rows" * (
                peer["rows"] < row["size"]
            )
            ours, theirs = (_spread(spread(side["seconds"]), 1e-3) for side in (row, peer))
            races.append(
                [*where, ours, name, theirs, _ratio(ratios[label]), f"{1 / ratios[label]['ratio']:.3g}"]
            )
        phases = [number(1e3 * seconds) for seconds in facts["seconds"].values()]
        traffic = f"{facts['traffic']:.1f} ({facts['traffic_with_tiles']:.0f})"
        method = f"{facts['moduli']} {facts['substrate']}"
        costs.append([*where, method, facts["redone"], *phases, traffic, number(row["scratch_bytes"] / 1e6)])
    text = (
        "Milliseconds. A ratio above 1 means that fatsimd is the faster. "
        "Slow peers are timed on a strip of rows and scaled up. NumPy's own loops have only one thread."
    )
    where = ["Product", "Size", "Threads"]
    header = [*where, "fatsimd", "Peer", "The peer's", "Ratio", "fatsimd's time over it"]
    yield from _section("Exact matrix products", text, header, races)
    yield from _absences(absent)
    text = "Of the last call, in ms. Traffic: bytes moved over the arrays' size (with the tiles)."
    phases = ["Scan", "Residues", "Products", "Rebuild", "Redo"]
    header = [*where, "Moduli", "Redone", *phases, "Traffic", "Extra MB"]
    yield from _section("Where an exact product's time goes", text, header, costs)


def _difference(share: float | None) -> str:
    return "-" if share is None else f"{20 * math.log10(share):.0f} dB" if share else "none"


def _audio(report: Record) -> Iterator[str]:
    verdicts = {True: "met", False: "missed", None: "not measured"}
    targets = (
        [
            each["what"],
            number(each["figure"]) if each["figure"] else "-",
            each["target"],
            verdicts[each["met"]],
        ]
        for each in report["summary"]["dsp_targets"]
    )
    yield from _section("Audio targets", "", ["What", "Figure", "Target", "Verdict"], targets)
    rows = (
        [
            row["name"],
            f"{label} {side['note']}".strip(),
            _spread(spread(side["seconds"]), 1e-9 * row["frames"]),
            *(_ratio(found["ratios"][label].get(ours)) for ours in BACK_ENDS),
            _difference(side["difference"]),
        ]
        for row, found in zip(report["dsp"], report["summary"]["dsp"], strict=True)
        for label, side in row["sides"].items()
    )
    header = ["Job", "Side", "ns a frame", "Default over it", "Fused C over it", "Difference"]
    text = "The difference is from the default back end's output, relative to its RMS. A peer with a dash "
    text += "does the job by another algorithm."
    yield from _section("Audio speeds", text, header, rows)
    yield from _absences(pair for row in report["dsp"] for pair in row["absent"].items())


def _audio_compiler(report: Record) -> Iterator[str]:
    examples = [
        pair for pair in zip(report["dsp"], report["summary"]["dsp"], strict=True) if pair[1]["passes"]
    ]
    rows = (
        [row["name"], f"{row['vector_share']:.0%}", _spread(spread(row["compile_seconds"]), 1e-3)]
        for row, _ in examples
    )
    header = ["Example", "Operations as vectors", "ms to compile"]
    yield from _section("The audio compiler", "For the default back end.", header, rows)
    worths: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for row, found in examples:
        for label, passes in found["passes"].items():
            for name, ratio in passes.items():
                worths[name, label][row["name"]] = f"{ratio:.2f}"
    names = [row["name"] for row, _ in examples]
    yield from _section(
        "What each pass is worth",
        "The time with that pass switched off, over the time with all of them.",
        ["Pass", "Back end", *names],
        ([*key, *(cells.get(name, "-") for name in names)] for key, cells in worths.items()),
    )


def _kernels(report: Record) -> Iterator[str]:
    groups = {
        "decode": "One token. Products stream their weights from memory; attention stays in the cache.",
        "prefill": "A batch of tokens, without quantizing its activations, which is an auxiliary operation.",
        "auxiliary": "Bytes read and written, within the cache.",
        "packing, cold": "Stored bytes, packed into memory that the system must first provide.",
        "packing, warm": "Stored bytes, packed again into the same memory.",
    }
    measured = [row for row in report["kernels"] if row["per_second"]]
    for group, text in groups.items():
        rows = (
            [
                *(row[key] for key in ("kernel", "threads", "shape")),
                f"{_spread(row['per_second'], 1e9)} G{row['unit']}/s",
                "-" if row["share"] is None else f"{row['share']:.1%} of {_LIMITS[row['limit']]}",
            ]
            for row in measured
            if row["group"] == group
        )
        yield from _section(f"Kernels: {group}", text, ["Kernel", "Threads", "Shape", "Speed", "Share"], rows)
    yield from _absences(
        (row["kernel"], row["per_second_reason"]) for row in report["kernels"] if not row["per_second"]
    )
