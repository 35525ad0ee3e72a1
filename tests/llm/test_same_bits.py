"""Nothing that is chosen for speed changes a logit or a sampled text."""

import hashlib
import json
import os
import platform
import sys

import pytest

import children
import fatsimd
import ggufs
import needs
import plans
from fatsimd import _native

# By numerics version. These are this library's own outputs: test_accuracy.py shows that they are right,
# and these that they are the same on every platform. A change that moves one raises FS_NUMERICS_VERSION.
PINNED = {
    1: {
        "q8_0": "bd4e840548b79022",
        "q4_0": "07432948dafcc381",
        "bf16": "aba25a28e9dfdba4",
        "q8_0 cache": "e1c2bf382b53a6bd",
        "text": "4e04d714bd44d04a",
    },
}
WEIGHTS_SHA256 = "5af571cbf074e6d2"
SAMPLING = {"temperature": 0.9, "seed": 7, "top_k": 200, "top_p": 0.95, "min_p": 0.001, "ignore_eos": True}
OPENING = "Once upon a time"

CHILD = """
    import hashlib, json, sys, fatsimd
    path, quant, ids, prompt, count, sampling = json.loads(sys.argv[1])
    model = fatsimd.load(path, quant)
    out = model.generate(prompt, count, **sampling)
    used = sorted({kernel["isa"] for kernel in out._describe_run()["kernels"]})
    print(json.dumps([fatsimd.isa(), used, hashlib.sha256(model.logits(ids)).hexdigest()[:16], out.tokens]))
"""


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def in_a_child(isa, *arguments):
    resolved, used, *results = children.python(CHILD, json.dumps(arguments), env={"FATSIMD_ISA": isa})
    order = _native.info()["isa"]["usable"]
    assert resolved == isa == max(used, key=order.index)
    return results


@pytest.fixture(scope="module")
def ids(real_model, prose):
    return real_model.tokenize(prose)[:530]


@pytest.fixture(scope="module")
def logits(real_model, ids):
    assert len(ids) == 530
    return real_model.logits(ids)


@pytest.fixture(scope="module")
def story(real_model):
    return real_model.generate(OPENING, 32, **SAMPLING)


def test_pinned_digests(logits, ids, story):
    folder = needs.small_model()
    assert digest((folder / "model.safetensors").read_bytes()) == WEIGHTS_SHA256, "another test model"
    assert PINNED[_native.info()["build"]["numerics"]] == {
        "q8_0": digest(logits),
        "q4_0": digest(fatsimd.load(folder, "q4_0").logits(ids[:140])),
        "bf16": digest(fatsimd.load(folder).logits(ids[:20])),
        "q8_0 cache": digest(fatsimd.load(folder, "q8_0", kv_cache="q8_0").logits(ids[:140])),
        "text": digest(story.text.encode()),
    }


@pytest.mark.parametrize(
    ("threads", "batch"),
    [(1, 530), (2, 1), (5, 7), *(pytest.param(n, 100, marks=pytest.mark.slow) for n in (3, 15))],
)
def test_the_real_model_on_any_threads_and_batch(logits, ids, story, threads, batch):
    model = fatsimd.load(needs.small_model(), "q8_0", threads)
    assert digest(model.logits(ids, batch)) == digest(logits)
    out = model.generate(OPENING, 32, **SAMPLING)
    assert (out.text, out.receipt["threads"]) == (story.text, threads)


@pytest.mark.parametrize("isa", _native.info()["isa"]["usable"])
def test_the_real_model_on_every_instruction_set(logits, ids, story, isa):
    length, count = (8, 4) if isa == "scalar" else (len(ids), 32)
    results = in_a_child(isa, str(needs.small_model()), "q8_0", ids[:length], OPENING, count, SAMPLING)
    assert results == [digest(logits[:length]), story.tokens[:count]]


LONG = [(at * at + 3 * at) % 269 for at in range(700)]


@pytest.mark.parametrize("kv_cache", ["f16", "q8_0"])
def test_a_tiny_model_in_every_combination(tmp_path, kv_cache):
    """Small enough for the scalar kernels to go through the long sums too."""
    path = ggufs.write_llama(tmp_path / "m.gguf", formats="q4_0", heads=2, kv_heads=1, context=700)
    sets, digests = plans.vector_sets(), set()
    with plans.switched_off(*sets):
        digests.add(digest(fatsimd.load(path, kv_cache=kv_cache).logits(LONG)))
    for threads in (1, 2, 3, 5, 15):
        model = fatsimd.load(path, threads=threads, kv_cache=kv_cache)
        for kept in range(len(sets)) or [0]:
            with plans.switched_off(*sets[kept + 1 :]):
                digests |= {digest(model.logits(LONG, batch)) for batch in (1, 7, 100, 700)}
    assert len(digests) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity and priority of threads")
@pytest.mark.parametrize(("threads", "starve_one"), [(8, False), (4, True)])
def test_threads_that_share_one_cpu(real_model, ids, logits, story, threads, starve_one):
    script = f"""
        import hashlib, json, os, sys
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        import fatsimd, numpy
        others = set(os.listdir("/proc/self/task"))
        model = fatsimd.load(sys.argv[1], "q8_0", threads={threads})
        model.logits([0])
        workers = set(os.listdir("/proc/self/task")) - others
        if {starve_one}:
            os.sched_setscheduler(int(min(workers)), os.SCHED_IDLE, os.sched_param(0))
        out = model.generate({OPENING!r}, 8, **{SAMPLING})
        bits = hashlib.sha256(model.logits({ids[:40]})).hexdigest()[:16]
        print(json.dumps([len(workers), bits, out.tokens, out.receipt["oversubscribed"]]))
    """
    expected = [threads - 1, digest(logits[:40]), story.tokens[:8], True]
    assert children.python(script, needs.small_model()) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_eight_threads_on_one_cpu_cost_at_most_twice_as_much_as_one():
    """On one CPU the process's CPU time is the wall time of an idle machine, whatever else is running."""
    script = """
        import json, os, sys
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import fatsimd
        def cost(threads):
            model = fatsimd.load(sys.argv[1], "q8_0", threads=threads)
            return min(model.generate([7] * 8, 12, ignore_eos=True).receipt["cpu_seconds"] for _ in range(3))
        print(json.dumps([cost(1), cost(8)]))
    """
    one, eight = children.python(script, needs.small_model())
    print(f"\n{eight / one:.2f} times")
    assert eight <= 2 * one


WITHOUT_NUMPY = """
    import hashlib, json, sys
    sys.modules["numpy"] = None  # importing it now fails
    import fatsimd
    model = fatsimd.load(sys.argv[1])
    out = model.generate("Hello there, all of you", 12, temperature=1.0, seed=5, ignore_eos=True)
    width = 4 * model._engine.network.vocabulary
    logits = memoryview(bytearray(width * len(out.tokens)))
    model._engine.write_logits(out.tokens, len(out.tokens), logits)
    bits = hashlib.sha256(logits[-width:]).hexdigest()[:16]
    used = sorted({kernel["isa"] for kernel in out.receipt["kernels"]})
    reasons = {entry["name"]: entry["reason"] for entry in out.receipt["isa_selection"]["sets"]}
    print(json.dumps({"isa": fatsimd.isa(), "used": used, "reasons": reasons, "results": [out.tokens, bits]}))
"""


@pytest.fixture(scope="module")
def native_results(tiny_gguf):
    model = fatsimd.load(tiny_gguf)
    tokens = model.generate("Hello there, all of you", 12, temperature=1.0, seed=5, ignore_eos=True).tokens
    return [tokens, digest(model.logits(tokens)[-1])]


def test_without_numpy(tiny_gguf, native_results):
    assert children.python(WITHOUT_NUMPY, tiny_gguf)["results"] == native_results


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="emulates this Python")
@pytest.mark.parametrize(
    ("cpu", "why_not_avx2"),
    [
        ("qemu64", "cpu_lacks_feature"),
        ("Haswell,-xsave", "os_lacks_support"),
        pytest.param("Skylake-Client,-avx2", "cpu_lacks_feature", marks=pytest.mark.slow),
        pytest.param("Skylake-Client,-fma", "cpu_lacks_feature", marks=pytest.mark.slow),
        pytest.param("Skylake-Client,-f16c", "cpu_lacks_feature", marks=pytest.mark.slow),
        pytest.param("Haswell", None, marks=pytest.mark.slow),
    ],
)
def test_an_emulated_cpu(tiny_gguf, native_results, cpu, why_not_avx2):
    seen = children.python(WITHOUT_NUMPY, tiny_gguf, under=[needs.program("qemu-x86_64"), "-cpu", cpu])
    assert seen["reasons"]["avx2"] == why_not_avx2
    isa = "scalar" if cpu == "qemu64" else "sse41" if why_not_avx2 else "avx2"
    assert (seen["isa"], seen["used"]) == (isa, sorted({isa, "scalar"}))
    assert seen["results"] == native_results
