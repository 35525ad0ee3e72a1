"""The check at first use, with all sets treated as untimed. Kernels really run, but on a made-up clock."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import children
import fatsimd
import plans
from fatsimd import _native, arrays
from fatsimd._errors import MismatchError
from fatsimd.llm.tuning import tuner
from fatsimd.tuning import first_use
from fatsimd.tuning.first_use import checker, microbenchmarks
from fatsimd.tuning.settings import SHAPES

OPERATION = "matmul.q4_0"
SETS = ["scalar"] + [
    kernel["isa"]
    for kernel in _native.info()["kernels"]
    if kernel["name"].startswith(f"{OPERATION}.") and kernel["isa"] in plans.vector_sets()
]
if len(SETS) < 3:
    pytest.skip("it takes two vector sets", allow_module_level=True)
*_, THIRD, NEXT, WIDEST = SETS
KERNEL = f"{OPERATION}.{WIDEST}"


class Machine:
    def __init__(self, monkeypatch):
        self.costs, self.wrong, self.noise = {}, set(), lambda: 1.0  # costs of OPERATION, by set and shape
        self.now, self.work = 0.0, Counter()
        real_benchmarks, real_verify = microbenchmarks.benchmarks, _native.verify

        def benchmarks(operation, isas, shape):
            for run in real_benchmarks(operation, isas, shape) if self.real else ():
                run()
            self.work["comparisons"] += 1
            costs = self.costs if operation == OPERATION else {}
            return [lambda isa=isa: self.spend(costs.get((isa, shape), 1.0)) for isa in isas]

        def streaming_benchmarks(operation, isas):
            costs = self.costs if self.costs_from_memory is None else self.costs_from_memory
            return [lambda isa=isa: self.spend(costs.get((isa, "vector"), 1.0)) for isa in isas]

        def verify(kernel, seed, cases):
            self.work["verifications"] += 1
            if kernel in self.wrong:
                raise MismatchError(f"{kernel}: planted")
            return real_verify(kernel, seed, cases) if self.real else 0

        self.real, self.costs_from_memory = False, None
        monkeypatch.setattr(microbenchmarks, "streaming_benchmarks", streaming_benchmarks)
        monkeypatch.setattr(microbenchmarks, "benchmarks", benchmarks)
        monkeypatch.setattr(microbenchmarks, "timer", lambda: self.now)
        monkeypatch.setattr(_native, "verify", verify)

    def spend(self, cost):
        self.now += 1e-4 * cost * self.noise()

    def restart(self):
        """Forgets what a new process would not know."""
        checker._results.clear()
        checker._wrong.clear()
        arrays._first_use_check.cache_clear()
        self.work.clear()
        for kernel in _native.info()["kernels"]:
            if kernel["reason"] == "switched_off":
                _native.switch(kernel["name"], True)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FATSIMD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def machine(cache, monkeypatch):
    monkeypatch.setattr(first_use, "TIMED_SETS", {"scalar"})
    made = Machine(monkeypatch)
    made.restart()
    yield made
    made.restart()


@pytest.fixture
def load(tiny_gguf):
    return lambda **options: fatsimd.load(tiny_gguf, context=32, threads=1, **options)


def receipt(model):
    return json.loads(json.dumps(model.generate([1, 2, 3], 2, ignore_eos=True).receipt, allow_nan=False))


def rows(receipt):
    return {row["kernel"]: row for row in receipt["first_use"]["kernels"]}


def ran(receipt):
    return {k["shape"]: k["isa"] for k in receipt["kernels"] if k["effective"].startswith(f"{OPERATION}.")}


def test_every_untimed_kernel_that_runs_was_checked(machine, load):
    machine.real = True
    seen = receipt(load(quant="q8_0"))
    assert {k["effective"] for k in seen["kernels"] if k["isa"] != "scalar"} <= rows(seen).keys()
    assert {"quantize.q8_0", "dequantize.q4_0"} <= {name.rpartition(".")[0] for name in rows(seen)}
    compared = [row for row in rows(seen).values() if row["verdict"] != "verified"]
    assert [row["kernel"].rpartition(".")[0] for row in compared] == ["attention.f16", "matmul.q8_0"]
    for row in compared:
        assert (row["verdict"], row["cached"], row["gives_way"]) == ("kept", False, [])
        assert row["ratios"] == {shape: {"estimate": 1, "low": 1, "high": 1} for shape in SHAPES}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "operation", [*(f"matmul.{f}" for f in plans.FORMATS), "attention.f16", "attention.q8_0"]
)
def test_a_microbenchmark_runs_the_kernel_and_shape_that_it_names(operation, shape):
    usable = {kernel["name"] for kernel in _native.info()["kernels"] if kernel["usable"]}
    isas = tuple(isa for isa in SETS if f"{operation}.{isa}" in usable)
    for isa, run in zip(isas, microbenchmarks.benchmarks(operation, isas, shape), strict=True):
        run()
        lines = run.func.__self__.report()["kernels"]
        assert (f"{operation}.{isa}", shape) in {(line["effective"], line["shape"]) for line in lines}


def test_a_slow_kernel_gives_way_for_that_shape_with_the_same_bits(machine, load, monkeypatch):
    machine.costs = {(WIDEST, "vector"): 1.3, (WIDEST, "tile"): 1.1}
    seen = receipt(model := load())
    assert ran(seen) == {"vector": NEXT, "tile": WIDEST}
    row = rows(seen)[KERNEL]
    assert (row["verdict"], row["rival"], row["gives_way"]) == ("slower", f"{OPERATION}.{NEXT}", ["vector"])
    assert [row["ratios"][shape]["estimate"] for shape in SHAPES] == [1.3, 1.1]
    assert list(rows(seen)[f"{OPERATION}.{NEXT}"]["ratios"]) == ["vector"]
    monkeypatch.setenv("FATSIMD_TUNE", "off")
    assert model.logits([1, 2], 1).tobytes() == load().logits([1, 2], 1).tobytes()


def test_one_row_is_judged_on_weights_from_memory(machine, load):
    machine.costs, machine.costs_from_memory = {(WIDEST, "vector"): 1.4}, {(WIDEST, "vector"): 0.7}
    seen = receipt(load())
    assert (ran(seen)["vector"], rows(seen)[KERNEL]["ratios"]["vector"]["estimate"]) == (WIDEST, 0.7)


def test_streaming_benchmarks_run_their_kernels_on_changing_matrices(monkeypatch):
    executed, execute = [], _native.Run.execute
    monkeypatch.setattr(_native.Run, "execute", lambda run, rows: (execute(run, rows), executed.append(run)))
    monkeypatch.setattr(microbenchmarks, "_MAX_STREAMED_BYTES", 6 << 20)
    for run in 2 * microbenchmarks.streaming_benchmarks(OPERATION, (WIDEST, NEXT)):
        run()
    assert [ran(run.report())["vector"] for run in executed] == [WIDEST, NEXT] * 2
    assert executed[0] is not executed[2]


def test_the_narrower_kernel_is_checked_in_turn_unless_it_is_a_timed_one(machine, load, monkeypatch):
    machine.costs = {(WIDEST, "tile"): 4, (NEXT, "tile"): 2}
    assert ran(receipt(load())) == {"vector": WIDEST, "tile": THIRD}
    monkeypatch.setattr(first_use, "TIMED_SETS", set(SETS[:-1]))
    assert ran(receipt(load())) == {"vector": WIDEST, "tile": NEXT}


def test_two_level_kernels_both_give_way_to_a_faster_third(machine, load):
    machine.costs = {(WIDEST, "tile"): 2, (NEXT, "tile"): 2}
    seen = receipt(load())
    assert ran(seen) == {"vector": WIDEST, "tile": THIRD}
    row = rows(seen)[KERNEL]
    assert (row["rival"], row["gives_way"]) == (f"{OPERATION}.{NEXT}", ["tile"])
    assert row["ratios"]["tile"] == {"estimate": 2, "low": 2, "high": 2, "rival": f"{OPERATION}.{THIRD}"}


def test_another_thread_may_add_a_result_while_the_file_is_written(machine, load, monkeypatch):
    def write_record(file, schema, record):
        for name in record["findings"]:
            checker._results[f"after {name}"] = []

    monkeypatch.setattr(checker, "write_record", write_record)
    load()


def test_noise_demotes_nothing_and_hides_no_slow_kernel(machine):
    draw = random.Random(0)
    machine.noise = lambda: draw.lognormvariate(0, 0.2) * (50 if draw.random() < 0.1 else 1)

    def demotions(cost):
        machine.costs = {(WIDEST, "tile"): cost}
        return sum(
            microbenchmarks.slowdown(OPERATION, WIDEST, NEXT, "tile", 1.15).low > 1.15 for _ in range(100)
        )

    assert demotions(1.05) == 0
    assert demotions(2) >= 90


def test_a_wrong_kernel_stays_off_until_its_file_is_deleted(machine, load, cache):
    machine.wrong = {KERNEL}
    for cached in (False, True):
        seen = receipt(load())
        assert ran(seen) == dict.fromkeys(SHAPES, NEXT)
        assert (rows(seen)[KERNEL]["verdict"], rows(seen)[KERNEL]["cached"]) == ("wrong_result", cached)
        assert rows(seen)[f"{OPERATION}.{NEXT}"]["verdict"] == "kept"
        assert seen["tuning"]["switched_off"] == {KERNEL: "wrong_result"}
        machine.wrong = set()
        machine.restart()
    next(cache.glob("tuning/*/wrong/*")).unlink()
    assert ran(receipt(load())) == dict.fromkeys(SHAPES, WIDEST)


def test_a_wrong_kernel_is_no_rival(machine, load):
    machine.wrong, machine.costs = {f"{OPERATION}.{NEXT}"}, {(WIDEST, "tile"): 2}
    assert ran(receipt(load())) == {"vector": WIDEST, "tile": THIRD}


def test_naming_the_set_keeps_it_unless_it_is_wrong(machine, load, monkeypatch):
    real = _native.info
    monkeypatch.setattr(
        _native, "info", lambda: (info := real()) | {"isa": info["isa"] | {"requested": WIDEST}}
    )
    machine.costs, machine.wrong = {(WIDEST, "tile"): 2}, {f"matmul.q8_0.{WIDEST}"}
    seen = receipt(load())
    assert (ran(seen), rows(seen)[KERNEL]["verdict"]) == (dict.fromkeys(SHAPES, WIDEST), "requested")
    assert f"matmul.q8_0.{WIDEST}" not in {kernel["effective"] for kernel in seen["kernels"]}


def test_the_tuner_starts_from_the_check_and_a_stored_tuning_wins(machine, load):
    machine.costs = {(WIDEST, "tile"): 2}
    stuck = iter(range(10**6))  # every reading takes a second, so there is no time for any candidate
    report = tuner.tune(load()._engine, 1, harness=tuner.Harness(stuck.__next__))
    assert {fields["isa"] for fields in report["choices"]["tile"].values()} == {NEXT}
    assert ran(receipt(load()))["tile"] == NEXT
    tuner.adopt(load()._engine, {})
    assert ran(receipt(load()))["tile"] == WIDEST


def test_a_tuning_without_a_search_does_not_prolong_a_finding(machine, load, monkeypatch):
    machine.costs = {(WIDEST, "tile"): 2}
    for _ in range(2):
        tuner.tune(load()._engine, 1, harness=tuner.Harness(iter(range(10**6)).__next__))
    assert tuner.stored_tuning(load()._engine)["tile"]
    machine.costs = {}
    monkeypatch.setattr(checker, "time", SimpleNamespace(time=lambda: 1e11))
    assert not tuner.stored_tuning(load()._engine).get("tile")


def test_a_later_process_does_no_work(machine, load):
    machine.costs = {(WIDEST, "tile"): 2}
    first = receipt(load())
    machine.restart()
    second = receipt(load())
    assert not machine.work
    assert ran(second) == ran(first)
    assert rows(second) == {name: row | {"cached": True} for name, row in rows(first).items()}


def test_a_kernel_that_was_slow_for_a_moment_comes_back(machine, load, monkeypatch):
    def at(seconds):
        """The set that runs prompts in a process that starts then, and whether that process timed any."""
        monkeypatch.setattr(checker, "time", SimpleNamespace(time=lambda: 1e9 + seconds))
        machine.restart()
        return ran(receipt(load()))["tile"], bool(machine.work)

    machine.costs = {(WIDEST, "tile"): 2}
    assert [at(0), at(59), at(60), at(500)] == [(NEXT, True), (NEXT, False), (NEXT, True), (NEXT, False)]
    assert at(-1e6) == (NEXT, True)  # a clock that was set back does not prolong the finding
    machine.costs = {}
    assert [at(0), at(1e8)] == [(WIDEST, True), (WIDEST, False)]


def test_damaged_findings_are_made_again(machine, load, cache):
    first = receipt(load())["first_use"]
    (path,) = cache.glob("first-use/*")
    sound = json.loads(path.read_text())
    values = [None, "x", [1.0], [9.0, 9.0, float("nan")], [9.0, "9", 9.0], [-1.0] * 3, {}]
    records = [sound | {"findings": dict.fromkeys(sound["findings"], value)} for value in values]
    records += [sound | {"findings": []}, sound | {"machine": "other"}, sound | {"schema": 0}, []]
    for text in ["", "{", *map(json.dumps, records)]:
        path.write_text(text)
        machine.restart()
        assert receipt(load())["first_use"] == first, text
        assert json.loads(path.read_text()) == sound


def test_without_a_cache_the_process_remembers(machine, load, cache):
    cache.write_text("a file where the folder would be")
    machine.wrong = {KERNEL}
    load()
    machine.work.clear()
    seen = receipt(load())
    assert not machine.work
    assert (rows(seen)[KERNEL]["verdict"], ran(seen)["tile"]) == ("wrong_result", NEXT)


def test_off_skips_it(machine, load, cache, monkeypatch):
    monkeypatch.setenv("FATSIMD_TUNE", "off")
    assert receipt(load())["first_use"] == {"status": "off", "reason": "FATSIMD_TUNE", "kernels": []}
    assert not machine.work and not list(cache.glob("first-use/*"))


def test_matmul_checks_its_format_once(machine):
    machine.costs, machine.wrong = {(NEXT, "vector"): 2}, {KERNEL}
    for _ in range(2):
        machine.work.clear()
        matrix = fatsimd.quantize(np.ones((16, 32)), "q4_0")
        assert fatsimd.matmul(np.ones(32), matrix) == pytest.approx(32, rel=0.01)
    assert not machine.work
    run = matrix._plan_for(1).start(1, {matrix._x: bytearray(128), matrix._y: bytearray(64)})
    run.execute(1)
    assert ran(run.report()) == {"vector": THIRD}


def test_timed_sets_import_and_write_nothing_and_the_check_needs_no_numpy(tiny_gguf, cache):
    script = """
        import json, sys
        sys.modules["numpy"] = None
        import fatsimd
        from fatsimd.tuning import first_use
        first_use.TIMED_SETS = set(sys.argv[2:])
        status = fatsimd.load(sys.argv[1]).generate([1], 1).receipt["first_use"]["status"]
        imported = [f"{first_use.__name__}.{x}" in sys.modules for x in ("checker", "microbenchmarks")]
        print(json.dumps([status, *imported]))
    """
    assert children.python(script, tiny_gguf, *SETS) == ["not_needed", False, False]
    assert not list(cache.glob("first-use/*"))
    assert children.python(script, tiny_gguf, "scalar") == ["checked", True, True]
    assert children.python(script, tiny_gguf, "scalar") == ["checked", True, False]
