"""Profiling a model, tuning for its profile, and swapping its plan while it answers."""

import itertools
import json
import random

import pytest

import fatsimd
import ggufs
from fatsimd import _native
from fatsimd._errors import OutOfMemoryError
from fatsimd.cli import main
from fatsimd.core.planner import Plan
from fatsimd.core.sensors import Reading
from fatsimd.llm.generate.options import checked_options
from fatsimd.llm.generate.runner import Runner
from fatsimd.llm.tuning import tuner
from fatsimd.llm.tuning.batch_stats import AXES, batch_stats
from fatsimd.llm.tuning.candidates import ReplanningRunner
from fatsimd.llm.tuning.workloads import workload
from fatsimd.tuning import search
from fatsimd.tuning.benchmarks import Benchmark, Harness
from fatsimd.tuning.profiles.profile import Profile, stored_profile
from fatsimd.tuning.profiles.replanner import ReplannerConfig
from fatsimd.tuning.profiles.tables import Cost
from fatsimd.tuning.settings import Setting

pytestmark = pytest.mark.usefixtures("widest_kernels")
SITE = "matmul.f16 64x128"
needs_vectors = pytest.mark.skipif(_native.isa() == "scalar", reason="there are only scalar kernels")
CONFIG = ReplannerConfig(window_seconds=0, window_calls=20, pairs=16, test_seconds=40, retest_seconds=80)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FATSIMD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tiny_gguf):
    return fatsimd.load(tiny_gguf, threads=1)


def answers(model, count, tokens):
    options = {"max_tokens": tokens, "ignore_eos": True, "speculate": False, "logprobs": 1, "temperature": 1}
    prompts = (random.Random(seed).choices(range(256), k=30) for seed in range(count))
    return [model._engine.sequence(prompt, checked_options(options | {"seed": 1})) for prompt in prompts]


def digests(scheduler, requests, between=lambda: None):
    for answer in requests:
        scheduler.add(answer)
    while scheduler.waiting or scheduler.running:
        scheduler.step()
        between()
    return [answer.result().receipt["output"]["digest"] for answer in requests]


def calls(answer):
    kernels = answer.result().receipt["kernels"]
    return {
        (k["shape"], k["isa"]): k["calls"] for k in kernels if (k["op"], k["format"]) == ("matmul", "f16")
    }


def test_a_profile_counts_what_ran_and_changes_nothing(model, cache):
    options = {"max_tokens": 10, "ignore_eos": True, "speculate": False, "logprobs": 1}
    plain = model.generate(range(100), **options)
    with model.profiling() as recorder:
        assert model.generate(range(100), cache_prompt=False, **options) == plain
        model.generate(range(120), **options)
        with pytest.raises(fatsimd.Error, match="already"), model.profiling():
            pass
    model.generate([1], 5)
    profile = recorder.profile()
    shapes = {sizes: cost.calls for sizes, cost in profile.shapes.items()}
    assert shapes == {(128, 64): 1, (24, 128): 1, (1, 128): 17, (1, 192): 1}
    assert profile.sites()[SITE].calls == 2 * 20  # layers, and batches
    assert profile.conditions["a prompt's token is cached"] == (100, 220)
    assert profile.conditions["an answer finds a cached prefix"] == (1, 2)
    assert not (cache / "profiles").exists()


def test_right_guesses_are_counted(model):
    with model.profiling(sampled=True) as recorder:
        receipt = model.generate([7] * 20, 30, logit_bias={7: 100}).receipt["generation"]
    guessed = recorder.profile().conditions["a guessed token is right"]
    assert guessed == (receipt["right_guesses"], receipt["guessed_tokens"]) and guessed.held > 10


def seen(**sites):
    shapes = {
        (8, 192): Cost(90, 7000),
        (4, 64): Cost(9, 2000),
        (1, 64): Cost(1, 100),
        (128, 64): Cost(1, 900),
    }
    return Profile("m", AXES, shapes, {(site, 8): cost for site, cost in sites.items()})


def test_the_tuner_works_on_the_batches_that_were_seen(model, monkeypatch):
    with model.profiling() as recorder:
        digests(model._engine.scheduler(5), answers(model, 5, 3))
    sites = dict.fromkeys(recorder.profile().sites(), Cost(1, 1)) | {SITE: Cost(1, 10_000)}
    searches, real = [], tuner.search
    monkeypatch.setattr(tuner, "search", lambda *given: searches.append(given) or real(*given))
    tuner.adopt(model._engine, {"vector": {SITE: Setting(prefetch=256)}})
    absent = Reading(None, "absent")
    clock = Harness(itertools.count(0, 0.01).__next__, lambda: 0, lambda: absent, lambda: absent)
    report = tuner.tune(model._engine, 21, profile=seen(**sites), harness=clock)
    assert [(work.shape, work.rows, until) for work, _, until, *_ in searches] == [
        ("tile", 128, pytest.approx(3)),
        ("few", 8, pytest.approx(21)),
    ]
    assert report["profile"]["few"] == {"share": pytest.approx(0.9), "rows": 8, "depth": 192}
    assert {row["site"] for row in report["rejected"] if row["shape"] == "few"} <= {SITE}
    assert list(searches[1][0].sites) == [SITE]
    assert tuner.look_up(model._engine).receipt["choices"]["vector"] == {SITE: {"prefetch": 256}}


def test_benchmarks_of_a_few_rows_compute_something_and_settings_do_not_change_it(model):
    work, other = workload(model._engine.network, "few", batch_stats(seen())["few"]), Setting("scalar", 1)
    pairs = [(benchmark(Setting()), benchmark(other)) for benchmark in work.sites.values()]
    for first, second in [*pairs, (work.whole({}), work.whole(dict.fromkeys(work.sites, other)))]:
        first.run()
        second.run()
        assert bytes(first.result) == bytes(second.result) and all(memoryview(bytes(first.result)).cast("f"))


@pytest.mark.parametrize("factor", [0.8, 1.2])
def test_threads_follow_measured_cost_if_the_whole_work_agrees(model, factor):
    costs = {"add": Cost(10, 10_000), "rmsnorm": Cost(10, 30_000), SITE: Cost(10, 10**6)}
    proposed = batch_stats(seen(**costs))["few"].threads_by_cost(model._engine.network, 8)
    assert proposed == {"add": 1, "rmsnorm": 2}
    now = [0.0]

    def whole(settings):
        return Benchmark(lambda: now.append(now.pop() + 0.01 * (factor if settings else 1)), b"same")

    work = search.Workload("few", 8, {}, whole, whole({}), rows=8, threads_by_cost=proposed)
    absent = Reading(None, "absent")
    clock = Harness(lambda: now[0], lambda: 8 * now[0], lambda: absent, lambda: absent)
    outcome = search.search(work, {}, 5, search.Registry(print), clock)
    assert outcome.settings == {site: Setting(threads=n) for site, n in proposed.items() if factor < 1}


@needs_vectors
def test_settings_for_a_few_rows_leave_prompts_alone(model, tiny_gguf):
    tuner.adopt(model._engine, {"few": {SITE: Setting("scalar")}})
    tuned = fatsimd.load(tiny_gguf, threads=1)
    requests = answers(tuned, 3, 5)
    assert digests(tuned._engine.scheduler(3), requests) == digests(
        model._engine.scheduler(1), answers(model, 3, 5)
    )
    assert sorted(calls(requests[0]).values()) == [2, 8] and calls(requests[0])["tile", "scalar"] == 8


@needs_vectors
def test_answers_and_counts_survive_swaps_and_a_distrusted_cache(model):
    expected = digests(model._engine.scheduler(1), answers(model, 3, 30))
    settings = [Setting(), Setting("scalar"), Setting(threads=1, tile=96)]
    plans = itertools.cycle([model._engine.network.plans({"few": {SITE: each}}) for each in settings])
    scheduler, requests = model._engine.scheduler(3), answers(model, 3, 30)

    def swap(new):
        old, scheduler.runner = scheduler.runner.plans, Runner(new)
        scheduler._workspace.keep_only((old.main, old.few, new.main, new.few))

    assert digests(scheduler, requests, lambda: swap(next(plans))) == expected
    assert requests[0].usage.prefill.tokens == 30  # so the cache was kept
    assert sum(calls(requests[0]).values()) == 2 * 30 and calls(requests[0])["tile", "scalar"] == 2 * 10

    steps, requests = itertools.count(), answers(model, 3, 30)
    assert digests(scheduler, requests, lambda: next(steps) == 9 and scheduler.reset_cache()) == expected
    assert requests[0].usage.prefill.tokens >= 40 and sum(calls(requests[0]).values()) == 2 * 30


def badly_tuned(path):
    model = fatsimd.load(path, threads=1)
    sites = [
        operation.site for operation in model._engine.network.graph.operations if operation.name == "matmul"
    ]
    tuner.adopt(model._engine, {"tile": dict.fromkeys(sites, Setting("scalar"))})
    return model, fatsimd.load(path, threads=1)


def replanned(model, tokens, **options):
    scheduler = model._engine.scheduler(4)
    scheduler.runner = ReplanningRunner(model._engine, **options)
    return scheduler, answers(model, 4, tokens)


@needs_vectors
def test_a_receipt_shows_promotion_rejection_and_rollback_and_the_answers_do_not(tiny_gguf):
    good, bad = badly_tuned(tiny_gguf)
    now = [0.0]
    scheduler, requests = replanned(
        bad, 250, config=CONFIG, timer=lambda: now[0], background=lambda work: work()
    )
    execute = scheduler.runner.profiler.execute

    def slowly(run, rows, depth):
        """The defaults are faster at first, and later slower."""
        execute(run, rows, depth)
        now[0] += (
            1 if scheduler.runner.plans is bad._engine.plans else 0.5 if requests[0].generated < 100 else 2
        )

    scheduler.runner.profiler.execute = slowly
    assert digests(scheduler, requests) == digests(good._engine.scheduler(1), answers(good, 4, 250))
    shown = requests[0].result().receipt["replanning"]
    kinds = [decision["kind"] for decision in shown["decisions"]]
    assert kinds[:2] == ["tuning_started", "tuning_promoted"] and {"tuning_rejected", "regression"} < set(
        kinds
    )
    assert (shown["swaps"], shown["choices"]["tile"][SITE]) == (2, {"isa": "scalar"})


@needs_vectors
def test_a_candidate_without_memory_costs_no_answer(tiny_gguf, monkeypatch):
    def refuse(*_):
        raise OutOfMemoryError("no scratch")

    good, bad = badly_tuned(tiny_gguf)
    expected = digests(good._engine.scheduler(1), answers(good, 4, 40))
    scheduler, requests = replanned(bad, 40, config=CONFIG, background=lambda work: work())
    assert digests(scheduler, requests, lambda: monkeypatch.setattr(Plan, "start", refuse)) == expected
    assert (
        scheduler.runner.replanner.receipt()["decisions"][1]["reason"] == "failed"
        and scheduler.runner.plans is bad._engine.plans
    )


@needs_vectors
def test_a_bad_plan_is_really_replaced(tmp_path):
    """On the real clock and thread. Scalar products are many times slower, which no busy machine hides."""
    good, bad = badly_tuned(ggufs.write_llama(tmp_path / "m.gguf", formats="q8_0", width=128, ffn=256))
    scheduler, _ = replanned(bad, 0, config=ReplannerConfig(window_seconds=0, window_calls=20, pairs=32))
    expected = digests(good._engine.scheduler(1), answers(good, 4, 120))
    for _ in range(20):
        requests = answers(bad, 4, 120)
        assert digests(scheduler, requests) == expected
        if (shown := requests[0].result().receipt["replanning"])["swaps"]:
            break
    (promoted, *_) = (decision for decision in shown["decisions"] if decision["kind"] == "tuning_promoted")
    assert promoted["candidate"] == "the defaults (few)"
    assert "scalar" not in str(shown["choices"]["few"]) and "scalar" in str(shown["choices"]["tile"])


def test_the_command(tiny_gguf, tmp_path, monkeypatch, capsys):
    def profile(*words, status=0):
        assert main(["profile", *map(str, words)]) == status
        return capsys.readouterr()[status]

    monkeypatch.chdir(tmp_path)
    assert "no profile is stored" in profile("show", status=1)
    run = "run", "--raw", "Hi", "-n", 4, "--no-speculate", "--logit-bias", "7=100", "-m", tiny_gguf
    assert "4 calls" in profile(*run, "-o", "one.json", "--trace", "trace.json").splitlines()[0]
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(span["name"] == SITE for span in spans) == 8

    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n{"prompt": "Ho"}\n')
    batch = "batch", "in.jsonl", "out.jsonl", *run[3:]
    assert [2, 64] in [row["sizes"] for row in json.loads(profile(*batch, "--json"))["shapes"]]
    assert "nothing ran" in profile(*batch, status=1)
    assert "8 calls" in profile("show") == profile("show", tiny_gguf)
    profile("merge", "one.json", "one.json", "one.json", "-o", "three.json")
    assert "12 calls" in profile("show", "three.json")
    profile("merge", "three.json", "--store")
    profile("trace", "-o", "again.json")
    assert json.loads((tmp_path / "again.json").read_text())["traceEvents"] == spans
    assert "no profile" in profile("show", "trace.json", status=1)

    assert main(["tune", "-m", str(tiny_gguf), "--budget", "0.05"]) == 0
    assert "Following a profile of 20 batches" in capsys.readouterr().err
    assert profile("forget", tiny_gguf) == "Removed 1 profile\n" and stored_profile() is None
    assert "no profile of" in profile("forget", tiny_gguf, status=1)
