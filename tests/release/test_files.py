"""The other files that users keep from a release still open whole, and still have their effect."""

import datetime
import json
import pickle
import re
import runpy
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import fatsimd
from fatsimd import dsp
from release import kept


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def effect_of(release):
    return runpy.run_path(str(release / "audio/effect.py"))["effect"]


# ---- Profiles ----


@pytest.mark.parametrize("name", ["profile.json", "audio/profile.json"])
def test_a_profile_is_read_whole(release, name):
    recorded, profile = kept.read(release / name), fatsimd.Profile.read(release / name)
    assert profile.calls == sum(row["calls"] for row in recorded["shapes"])
    profile.save("again.json")
    assert not kept.missing(recorded, kept.read(Path("again.json")))


def test_the_tuner_follows_a_models_profile(release, facts):
    flags = ("-m", "tiny.gguf", "--budget", 0.01, "--json")
    report = kept.fatsimd_json("tune", "--profile", release / "profile.json", *flags)
    assert not kept.missing(facts["tuner_sees"], report["profile"])
    model = fatsimd.load("tiny.gguf")
    with model.profiling() as recorder:
        model.generate("Hello", 3)
    old, new = fatsimd.Profile.read(release / "profile.json"), recorder.profile()
    assert old.axes == new.axes  # or they cannot be added
    assert old.sites().keys() <= new.sites().keys() and old.conditions.keys() <= new.conditions.keys()


def test_the_compiler_follows_an_audio_profile(release, facts):
    path = release / "audio/profile.json"
    stream = dsp.compile(effect_of(release), profile=path).stream()
    assert kept.sha256(stream.process(kept.AUDIO).tobytes()) == facts["audio"]["samples"]
    assert stream.receipt["specialized"] == facts["audio"]["specialized"]
    old, new = fatsimd.Profile.read(path), dsp.compile(effect_of(release)).profile(kept.AUDIO, block=128)
    assert old.axes == new.axes and old.conditions.keys() <= new.conditions.keys()


# ---- Audio programs ----


def test_a_graph_is_read_whole_and_gives_the_same_samples(release, facts):
    graph = dsp.from_json((release / "audio/graph.json").read_text("utf-8"))
    assert not kept.missing(kept.read(release / "audio/graph.json"), json.loads(dsp.to_json(graph)))
    assert kept.sha256(dsp.compile(graph).stream().process(kept.AUDIO).tobytes()) == facts["audio"]["samples"]


@pytest.mark.parametrize("source", ["effect.py", "graph.json"])
def test_a_golden_file_still_holds(release, source, monkeypatch):
    monkeypatch.setenv("FATSIMD_GPU", "off")
    golden = ("--golden", release / "audio/golden.npz")
    report = kept.fatsimd_json(
        "dsp", "verify", release / "audio" / source, "--seconds", 0.005, *golden, "--json"
    )
    assert report["ok"] and report["golden"]["status"] == "matches"


def test_one_bit_of_a_golden_file_is_seen(release, monkeypatch):
    monkeypatch.setenv("FATSIMD_GPU", "off")
    with np.load(release / "audio/golden.npz") as golden:
        arrays = dict(golden)
    arrays["output impulse"].view(np.uint32)[-1] ^= 1
    np.savez("changed.npz", **arrays)
    assert (
        dsp.verify(dsp.compile(effect_of(release)), seconds=0.005, golden="changed.npz")["golden"]["status"]
        == "differs"
    )


def test_an_audit_log_is_continued_in_the_same_form(release):
    shutil.copy(release / "audit.jsonl", "audit.jsonl")
    with fatsimd.subscribe(fatsimd.audit_log("audit.jsonl")) as subscription:
        dsp.compile(effect_of(release))
        assert subscription.flush(120)
    old, whole = kept.read_lines(release / "audit.jsonl"), kept.read_lines(Path("audit.jsonl"))
    assert whole[: len(old)] == old

    def forms(events):  # which loops are vectorized depends on the CPU, so the kinds are not compared
        return {(event["schema"], key) for event in events for key in (*event, *event["details"])}

    assert forms(old) and forms(old) <= forms(whole[len(old) :])


# ---- Caches ----


def test_a_tuning_does_no_harm_and_is_read_whole_under_this_machines_key(release):
    """A tuning belongs to one CPU and one build, so a later build leaves it aside. Its format is pinned."""

    def generate():
        return fatsimd.load("tiny.gguf", threads=2).generate("Hello there", 4, logprobs=2)

    untuned, (file,) = generate(), release.glob("tuning/*.json")
    recorded = kept.read(file)
    put(Path("cache/tuning", recorded["key"], file.name), json.dumps(recorded))
    assert generate() == untuned

    key = untuned.receipt["tuning"]["key"]
    put(Path("cache/tuning", key, file.name), json.dumps(recorded | {"key": key}))
    tuned = generate()
    usable = kept.fatsimd_json("info", "--json")["isa"]["usable"]
    choices = {
        shape: {site: choice for site, choice in sites.items() if choice.get("isa", "scalar") in usable}
        for shape, sites in recorded["choices"].items()
    }
    expected = {"status": "hit", "choices": choices} | {
        k: recorded[k] for k in ("budget_seconds", "rejected")
    }
    assert not kept.missing(expected, tuned.receipt["tuning"])
    assert tuned == untuned
    assert kept.fatsimd_json("tune", "--rollback", "--json")["rolled_back"] == recorded["subject"]


def test_packed_weights_are_used_rightly_or_discarded(release, facts):
    (file,) = release.glob("packed/*.packed")
    key = kept.packed_key(Path("narrow.gguf"), "q4_0", facts["build"])
    Path("cache/packed").mkdir(parents=True)
    Path(f"cache/packed/{key}.packed").write_bytes(
        file.read_bytes().replace(file.stem.encode(), key.encode())
    )
    for _ in range(2):
        model = fatsimd.load("narrow.gguf", "q4_0", cache_packed=True)
        assert kept.sha256(model.logits(range(20)).tobytes()) == facts["packed_logits"]
    assert model.generate("Hello", 1).receipt["packing_cache"]["status"] == "hit"


# ---- Reports ----


@pytest.mark.parametrize("name", ["measured", "published"])
def test_a_benchmark_report_is_read_whole_and_shows_the_same_figures(release, name):
    def figures(text):
        return Counter(re.findall(r"\b\d[\d,]*\.\d+", text))

    path = release / f"bench/{name}.json"
    assert not kept.missing(kept.read(path), kept.fatsimd_json("bench", "--from", path, "--json"))
    shown = figures(path.with_suffix(".txt").read_text("utf-8"))
    assert shown and not shown - figures(kept.fatsimd("bench", "--from", path))


def test_the_gates_history_is_read_whole(release):
    shutil.copytree(release / "gate", "gate")
    runs = kept.fatsimd_json("gate", "--state", "gate", "--history", "--json")
    assert not kept.missing([kept.read(release / "gate-report.json")], runs)
    assert runs[0]["time"] in kept.fatsimd("gate", "--state", "gate", "--history")


def test_the_gate_judges_by_a_releases_baseline_waiver_and_history(release):
    """The state moves to this machine's key and today's date. Its speeds are made unbeatable, so that
    the verdict does not depend on the machine."""
    key, today = kept.gate_key(Path("narrow.gguf")), datetime.datetime.now(datetime.timezone.utc).date()

    def moved(pattern):
        (file,) = release.glob(pattern)
        record = kept.read(file)
        if "speeds" in record:
            speeds = {name: [1e9 * speed for speed in each] for name, each in record["speeds"].items()}
            return json.dumps(record | {"key": key, "speeds": speeds})
        return json.dumps(record | {"granted": str(today), "until": str(today + datetime.timedelta(9))})

    put(Path(f"gate/baselines/{key}.json"), moved("gate/baselines/*.json"))
    put(Path(f"gate/waivers/{key}.json"), moved("gate/waivers/*.json"))
    put(Path("gate/history.jsonl"), moved("gate/history.jsonl"))
    report = kept.fatsimd_json("gate", *kept.GATE_FLAGS, "--only", "correctness,performance")
    assert kept.read(release / "gate-report.json").keys() <= report.keys()
    assert report["gates"]["correctness"]["status"] == "passed"
    assert report["gates"]["performance"]["status"] == "waived"
    assert "the machine is shared" in report["gates"]["performance"]["detail"]
    assert len(report["flags"]) == 4  # both speeds, against the baseline and against the run before


# ---- Pickles ----
# A pickle names modules. If a class moves, its old module must still give it.


def test_a_pickled_model_loads_with_its_settings(release):
    model = pickle.loads((release / "pickles/model.pickle").read_bytes())
    recorded = kept.read(release / "pickles/contents.json")["generation"]
    generation = model.generate("Hello", 2, logprobs=1, prompt_logprobs=0)
    assert generation.receipt["output"]["digest"] == recorded["receipt"]["output"]["digest"]
    settings = [generation.receipt["model"][key] for key in ("quant", "context", "kv_cache")]
    assert settings == ["q8_0", 200, "q8_0"]
