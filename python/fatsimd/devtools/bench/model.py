"""A whole model, in turns with its peers.

The work is llama-bench's: random tokens, logits only after a prompt's last token, and no sampling. As there,
a sample from an empty context starts with new buffers, after a short prompt has touched every weight.
"""

import functools
import itertools
import random
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fatsimd import _native
from fatsimd.core.receipt import unknown
from fatsimd.core.statistics import percentile
from fatsimd.devtools.bench import meter, peers
from fatsimd.devtools.bench.peers import Choice, Job, Peer, Test
from fatsimd.devtools.bench.report import Record, spread
from fatsimd.devtools.bench.settings import Settings
from fatsimd.devtools.bench.subject import Subject
from fatsimd.llm.graph.causal import Context
from fatsimd.llm.model import Model, load

_PROFILED_TOKENS = 16

Flags = dict[str, dict[str, Choice] | str]  # by peer and test, or why a peer's trial failed


@dataclass
class _Samples:
    costs: list[meter.Costs] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)  # of a whole prompt, or of one generated token
    kernels: list[Record] = field(default_factory=list)


def _tests(settings: Settings) -> list[Test]:
    return [
        test
        for test in (Test("prompt", settings.prompt), Test("generation", settings.generate))
        if test.tokens
    ]


def choose_flags(subject: Subject, settings: Settings, threads: int, depth: int) -> Flags:
    flags: Flags = {}
    for peer in settings.peers:
        tests = [test for test in _tests(settings) if not peers.lack(peer, test, depth)]
        job = Job(subject.location, threads, depth, settings.kv_cache)
        try:
            flags[peer.label] = peers.choose_flags(peer, job, tests, settings.trial) if tests else {}
        except peers.PeerError as error:
            flags[peer.label] = _noted(peer, job, error)
    return flags


def measure_model(subject: Subject, settings: Settings, threads: int, depth: int, flags: Flags) -> Record:
    tests, peak_is_ours = _tests(settings), meter.forget_peak()
    room = depth + max(settings.prompt, settings.generate, peers.WARM_UP_TOKENS, _PROFILED_TOKENS + 1)
    with meter.metering() as loading:
        model = load(subject.model, subject.quant, threads, room, kv_cache=settings.kv_cache)
    draw = functools.partial(_random_tokens, random.Random(0), model._engine.network.logits.width)
    filled = Context(model._engine.network, model._engine.plans.main)
    filled.feed(draw(depth))

    def context() -> Context:
        if not depth:
            return Context(model._engine.network, model._engine.plans.main)
        filled.truncate(depth)
        return filled

    ours = {test: _Samples() for test in tests}
    held: Counter[str] = Counter()

    def our_turn(_: int) -> None:
        context().feed(draw(peers.WARM_UP_TOKENS))
        for test in tests:
            used = context()
            _sample(used, test, draw(test.tokens), ours[test])
            sizes = {"scratch_bytes": used.run.report()["scratch_bytes"], "kv_cache_bytes": used.cache.nbytes}
            held.update(Counter(sizes) - held)

    job = Job(subject.location, threads, depth, settings.kv_cache)
    theirs = {peer.label: _peer_records(peer, tests, depth, flags[peer.label]) for peer in settings.peers}
    turns: list[Callable[[int], None]] = [our_turn]
    for peer in settings.peers:
        turns.append(functools.partial(_peer_turn, peer, job, settings, flags, theirs[peer.label]))
    for repetition in range(settings.repetitions):
        first = repetition % len(turns)  # nobody always follows the same neighbour
        for turn in turns[first:] + turns[:first]:
            turn(repetition)

    record: Record = {
        "model": subject.label,
        "threads": threads,
        "depth": depth,
        "prompt_tokens": settings.prompt,
        "generation_tokens": settings.generate,
        "kv_cache": settings.kv_cache,
        "formats": model._engine.identity.facts["formats"],
        "load": meter.mean_costs([loading]),
        "memory": {"weight_bytes": model._engine.identity.facts["weight_bytes"], **held}
        | meter.resident_memory(peak_is_ours),
    }
    for test in tests:
        record[test.name] = _summary(test, ours[test]) | {
            "peers": {label: each[test] for label, each in theirs.items()}
        }
    if settings.prompt:
        record["prompt"]["macs_per_second"] = (
            _macs_per_token(model) * record["prompt"]["tokens_per_second"]["median"]
        )
    if settings.generate:
        generation, nbytes = record["generation"], _bytes_per_token(model, depth + settings.generate // 2)
        rate = nbytes * generation["tokens_per_second"]["median"]
        generation |= {"bytes_per_token": nbytes, "bytes_per_second": rate}
        generation |= _through_python(model, depth)
    return record


def _random_tokens(source: random.Random, vocabulary: int, count: int) -> list[int]:
    return [source.randrange(vocabulary) for _ in range(count)]


def _sample(context: Context, test: Test, tokens: list[int], samples: _Samples) -> None:
    # Reading the clock around each kernel is nothing to a prompt, but would show in a token.
    context.run.reset(timed=test.name == "prompt")
    with meter.metering() as costs:
        marks = [time.perf_counter()]
        if test.name == "prompt":
            context.feed(tokens)
            marks.append(time.perf_counter())
        else:
            for token in tokens:
                context.step(token)
                marks.append(time.perf_counter())
    samples.costs.append(costs)
    samples.latencies += [end - start for start, end in itertools.pairwise(marks)]
    samples.kernels += context.run.report()["kernels"]


def _summary(test: Test, samples: _Samples) -> Record:
    seconds, costs = [float(each["wall_seconds"]) for each in samples.costs], meter.mean_costs(samples.costs)
    latency = "first_token_seconds" if test.name == "prompt" else "token_seconds"
    return {
        "tokens": test.tokens,
        "seconds": seconds,
        "tokens_per_second": spread([test.tokens / each for each in seconds]),
        latency: {f"p{percent}": percentile(samples.latencies, percent) for percent in (50, 95)},
        **costs,
        "cpu_percent": 100 * costs["cpu_seconds"] / costs["wall_seconds"],
        "cpu_seconds_per_token": costs["cpu_seconds"] / test.tokens,
        "profile": _profile(samples.kernels, sum(seconds)),
    }


def _profile(lines: Sequence[Record], seconds: float) -> dict[str, float]:
    """Each timed kernel's share of the wall time, largest first."""
    nanoseconds: Counter[str] = Counter()
    for line in lines:
        if "nanoseconds" in line:
            nanoseconds[line["effective"]] += line["nanoseconds"]
    return {kernel: spent / 1e9 / seconds for kernel, spent in nanoseconds.most_common()}


def _through_python(model: Model, depth: int) -> Record:
    """Runs the loop of `model.generate` with the kernels timed. All other time is put down to Python, the
    choice of a token and the executor's own work too, so its share is an upper bound."""
    with model._engine._borrowed_scheduler() as batcher:
        batcher.timed = True
    prompt = [0] * (depth + 1)
    model.generate(prompt, 1)  # into the prefix cache
    receipt = model.generate(prompt, _PROFILED_TOKENS, ignore_eos=True, speculate=False)._describe_run()
    profile = _profile(receipt["kernels"], receipt["wall_seconds"])
    python = 1 - sum(profile.values())
    return {
        "profile": profile,
        "python_share": python,
        "python_seconds_per_token": python * receipt["wall_seconds"] / _PROFILED_TOKENS,
    }


def _macs_per_token(model: Model) -> int:
    """Of the weights that every token of a prompt meets."""
    products = (each for each in model._engine.network.graph.operations if each.share and not each.rows)
    return sum(
        round(each.share * each.fields["matrix"].rows) * each.fields["matrix"].columns for each in products
    )


def _bytes_per_token(model: Model, position: int) -> int:
    graph = model._engine.network.graph
    weights = sum(int(each.share * each.fields["matrix"].nbytes) for each in graph.operations if each.share)
    cached = sum(2 * _native.row_bytes(graph.kv_format, heads * size) for heads, size in graph.kv_layers)
    return weights + position * cached


# ---- The peers' side ----


def _peer_records(
    peer: Peer, tests: list[Test], depth: int, flags: dict[str, Choice] | str
) -> dict[Test, Record]:
    records = {}
    for test in tests:
        if reason := peers.lack(peer, test, depth):
            records[test] = unknown("seconds", reason)
        elif isinstance(flags, str):
            records[test] = unknown("seconds", flags)
        else:
            records[test] = {
                "seconds": [],
                # Filling the cache costs many samples, so a peer that can keep it does them all in one turn.
                "paired": not (depth and "-d" in peer.options),
                "flags": peers.without_folders(" ".join(flags[test.name].flags)),
                "trial": flags[test.name].trial,
            }
    return records


def _peer_turn(
    peer: Peer, job: Job, settings: Settings, flags: Flags, records: dict[Test, Record], repetition: int
) -> None:
    if isinstance(chosen := flags[peer.label], str):
        return
    due = [test for test, record in records.items() if record["seconds"] is not None]
    for shared, group in itertools.groupby(due, lambda test: chosen[test.name].flags):
        tests = list(group)
        paired = records[tests[0]]["paired"]
        if not paired and repetition != settings.repetitions // 2:
            continue
        try:
            results = peers.run(peer, job, tests, shared, 1 if paired else settings.repetitions)
            for test in tests:
                result = peers.result_of(results, test)
                records[test]["seconds"] += result["seconds"][-1:] if paired else result["seconds"]
                records[test]["commit"] = result.get("build_commit")
        except peers.PeerError as error:
            records |= dict.fromkeys(tests, unknown("seconds", _noted(peer, job, error)))


def _noted(peer: Peer, job: Job, error: peers.PeerError) -> str:
    """One file that a peer cannot run must not cost the other measurements."""
    warnings.warn(f"{peer.label} has no figure for {job.model.name}: {error}", stacklevel=2)
    return str(error)
