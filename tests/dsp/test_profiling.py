"""Profiles of audio, what the compiler makes of them, and streams that re-plan."""

import gc
import json
import pickle
import runpy
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import children
import fatsimd
import needs
from fatsimd import cli, dsp
from fatsimd.dsp.driver import executables
from fatsimd.dsp.profiling.guided_stream import replanner
from fatsimd.tuning.profiles import cache
from fatsimd.tuning.profiles.profile import Profile, stored_profile
from fatsimd.tuning.profiles.replanner import ReplannerConfig
from fatsimd.tuning.profiles.tables import Cost, Rate

EXAMPLE = needs.ROOT / "examples/dsp/multi_effect.py"
QUIET = np.random.default_rng(0).uniform(-0.3, 0.3, 256 * 400).astype(np.float32)


def effect(x):
    wet = dsp.convolve(x, np.linspace(0.02, 0, 99)) + dsp.lowpass(x, 30)
    y = dsp.select(dsp.param("on", 0, 0, 1, smooth=0.01) > 0, wet, x) * dsp.param("gain", 1, 0, 2)
    return dsp.select(abs(y) > 0.9, dsp.tanh(y), y)


PEAK = f"test_profiling.py:{effect.__code__.co_firstlineno + 3}"
PLAIN = dsp.compile(effect)


def notes(explained):
    rows = [line.split(maxsplit=2) for line in explained.explain().splitlines()]
    return {row[1]: row[2] for row in rows if row[:1] in (["profile"], ["threads"])}


def calls(stream, op):
    return sum(line["calls"] for line in stream.receipt["kernels"] if line["op"] == op)


@pytest.mark.parametrize("mode", [True, "sampled"])
def test_a_profile_counts_what_happened(mode):
    stream, audio = PLAIN.stream(profile=mode), QUIET.copy()
    audio[[300, 1000]] = 2  # in two of the first 16 tiles, which are all looked at
    stream.set(gain=0.7)  # before the first sample, which is no move
    for block in audio[: 16 * 256].reshape(-1, 256):
        stream.process(block)
    early = stream.profile()
    assert early.conditions[f"{PEAK} holds in a tile"] == (2, 16)
    assert early.conditions[f"{PEAK} fails in a tile"] == (16, 16)
    assert early.conditions["gain = 0.7"] == (16, 16) and early.sites()[f"selectlt at {PEAK}"].calls == 16
    stream.reset()
    for number in range(100):
        stream.set(on=number // 40 % 2)
        stream.process(audio[: 5 if number % 4 else 100])
    profile = stream.profile()
    assert {size: cost.calls for size, cost in profile.shapes.items()} == {(256,): 16, (5,): 75, (128,): 25}
    assert profile.parameters == {"on": (2, 116), "gain": (0, 116)}
    assert profile == stream.profile() and bool(profile.spans) == (mode is True)
    assert PEAK in str(profile)


def test_a_parameter_of_many_lanes_rests_and_fits_the_table():
    def chord():
        return dsp.sum(dsp.saw(dsp.param("hertz", np.linspace(50, 900, 40), 0, 1000)))

    profile = dsp.compile(chord).profile(999)
    assert max(map(len, str(profile).splitlines()[1:])) < 100
    stream = dsp.compile(chord, profile=profile).stream()
    assert stream.process(999).tobytes() == dsp.compile(chord).render(999).tobytes()
    assert stream.receipt["specialized"] == ["hertz"]


def test_operations_lie_within_their_blocks_in_the_trace():
    profile = PLAIN.profile(QUIET[:2560], block=256)
    blocks = [span for span in profile.spans if span.name == "block"]
    steps = [span for span in profile.spans if span.name != "block"]
    assert len(blocks) == 10 and sum(span.nanoseconds for span in blocks) == round(1e9 * profile.seconds)
    assert {span.name for span in steps} == set(profile.sites())
    for step in steps:
        assert any(0 <= step.start - each.start <= each.nanoseconds - step.nanoseconds for each in blocks)


def test_each_decision_is_made_and_shown():
    program = dsp.compile(effect, profile=PLAIN.profile(QUIET, block=48, params={"gain": 0.1}))
    said = notes(program)
    assert "on = 0, gain = 0.1;" in said["resting"] and f"the yes of {PEAK}, in 0.0%" in said["rare"]
    assert "tiles of 64 frames" in program.explain() and "too short" in said["threads"]
    assert "resting" not in notes(PLAIN)
    stream, plain = program.stream(), PLAIN.stream()
    for each in stream, plain:
        each.set(gain=0.1)
    assert stream.process(QUIET).tobytes() == plain.process(QUIET).tobytes()
    assert stream.receipt["specialized"] == ["gain", "on"]
    assert not calls(stream, "dsp_fir") and calls(plain, "dsp_fir") and calls(stream, "dsp_biquad")
    idle = [sum(not step["calls"] for step in each.receipt["steps"]) for each in (stream, plain)]
    assert idle[0] > 10 > idle[1]  # the tanh
    again = pickle.loads(pickle.dumps(program))
    assert again.render(QUIET * 9).tobytes() == PLAIN.render(QUIET * 9).tobytes()


@pytest.mark.slow
def test_a_rare_side_in_a_one_sample_loop_is_an_unlikely_branch_in_c(monkeypatch):
    monkeypatch.setenv("CC", f"{needs.program('cc')} -O0")  # which compiles much sooner

    def resonator(x):
        y = dsp.feedback(x.lanes)
        rung = x + 0.5 * dsp.delay(y)
        return y.define(dsp.select(abs(rung) > 1, dsp.select(rung < 5, dsp.tanh(rung), 0), rung))

    audio, plain = QUIET.reshape(-1, 2).copy(), dsp.compile(resonator, backend="c", channels=2)
    program = dsp.compile(resonator, backend="c", channels=2, profile=plain.profile(audio))
    assert "unlikely branch" in notes(program)["rare"]
    audio[[50, 900, 2000, 4000], -1] = 3, -2, np.nan, 9
    with pytest.warns(RuntimeWarning):
        assert program.render(audio).tobytes() == plain.render(audio).tobytes()


def test_a_side_that_is_often_taken_and_a_parameter_that_moves_stay_as_they_are():
    stream = PLAIN.stream(profile=True)
    for number, block in enumerate(9 * QUIET.reshape(-1, 256)):
        stream.set(gain=1 + (number == 399))
        stream.process(block)
    said = notes(dsp.compile(effect, profile=stream.profile()))
    assert (
        said["rare"].startswith("nothing") and "on = 0;" in said["resting"] and "gain" not in said["resting"]
    )


def test_the_guard_fails_and_holds_again():
    stream, plain = dsp.compile(effect, profile=PLAIN.profile(QUIET)).stream(), PLAIN.stream()
    specialized = []
    for number, block in enumerate(QUIET[:3000].reshape(-1, 200)):
        for each in stream, plain:
            each.set(on=4 <= number < 8)
        assert stream.process(block).tobytes() == plain.process(block).tobytes()
        specialized.append(bool(stream.receipt["specialized"]))
    assert specialized == [True] * 4 + [False] * 7 + [True] * 4  # the way back takes 480 frames
    assert calls(stream, "dsp_biquad") == calls(plain, "dsp_biquad")
    stream.reset()
    assert stream.process(QUIET).tobytes() == PLAIN.render(QUIET).tobytes()


def test_measured_cost_parts_branches_among_threads():
    def branches(x):
        left = dsp.delay(x, 5) * x
        right = dsp.delay(abs(x), 7) * 3
        return left + right

    def profile(nanoseconds):
        lines = (branches.__code__.co_firstlineno + n for n in (1, 2))
        sites = {(f"mul at test_profiling.py:{line}", 1024): Cost(1, nanoseconds) for line in lines}
        return Profile("branches", ("frames",), {(1024,): Cost(1, 2 * nanoseconds)}, sites)

    light, heavy = (dsp.compile(branches, profile=profile(time)) for time in (300, 90_000))
    assert notes(light)["threads"].startswith("nothing") and "2 threads" in notes(heavy)["threads"]
    assert heavy.render(QUIET, threads=2).tobytes() == dsp.compile(branches).render(QUIET).tobytes()


def test_profiles_are_stored_and_merged_for_each_program():
    cache.forget()
    assert "resting" not in notes(dsp.compile(effect, profile=True))
    for gain in 1, 2:
        PLAIN.profile(QUIET, block=1024, params={"gain": gain}).save()
    dsp.compile(lambda: dsp.sine(5)).profile(99).save()
    assert stored_profile(f"{Path(__file__).resolve()}").calls == 200
    assert "behind a guard, on = 0;" in notes(dsp.compile(effect, profile=True))["resting"]


def test_a_stale_profile_is_harmless_and_a_wrong_one_is_refused(tmp_path):
    settings = "on = 7", "on = nan", "gain = 1 2", "gain = x", "gain = ", "gone = 1", "a.py:1 holds in a tile"
    rests = dict.fromkeys(("on", "gain", "gone"), Rate(0, 99))
    stale = Profile("old", ("frames",), {(0,): Cost(1, 1)}, {}, dict.fromkeys(settings, Rate(99, 99)), rests)
    assert dsp.compile(effect, profile=stale).render(QUIET).tobytes() == PLAIN.render(QUIET).tobytes()
    for wrong, words in (
        (3, "give a Profile"),
        (Profile("m", ("rows",)), "not one of audio"),
        (tmp_path / "no", "no"),
    ):
        with pytest.raises(fatsimd.Error, match=words):
            dsp.compile(effect, profile=wrong)
    with pytest.raises(fatsimd.Error, match="records no profile"):
        PLAIN.stream().profile()
    with pytest.raises(fatsimd.Error, match=r"give it to dsp\.compile"):
        PLAIN.stream(profile=stale)


class Stage:
    """A stream that re-plans by a made-up clock: each resting parameter is a factor of `specialized`."""

    def __init__(self, specialized):
        self.specialized, self.now, self.frames, self.waiting = specialized, 0.0, 0, []
        self.stream, self.plain = PLAIN.stream(replan=True), PLAIN.stream()
        self.switch, config = (
            self.stream._switch,
            ReplannerConfig(100, 50, pairs=16, test_seconds=1000, retest_seconds=300),
        )
        self.switch.replanner = replanner(
            self.switch, config=config, timer=self.timer, background=self.waiting.append
        )

    def timer(self):
        frames = self.switch.current.native.frames()
        if frames > self.frames:
            self.now += self.specialized ** len(self.switch.current.guard) + frames % 7 / 1000
        self.frames = frames
        return self.now

    def play(self, blocks, monkeypatch):
        for block in QUIET[: 64 * blocks].reshape(-1, 64):
            with monkeypatch.context() as patch:
                patch.setattr(executables, "build", None)  # no block may compile
                assert self.stream.process(block).tobytes() == self.plain.process(block).tobytes()
            while self.waiting:
                self.waiting.pop()()
        decisions = self.stream.receipt["replanning"]["decisions"]
        return [each["kind"] for each in decisions if each.get("candidate") == "resting parameters"]


def test_a_faster_plan_is_promoted_and_rolled_back_when_it_regresses(monkeypatch):
    stage, heard = Stage(0.5), []
    with fatsimd.subscribe(heard.append):
        assert stage.play(300, monkeypatch) == ["tuning_promoted"]
        assert stage.stream.receipt["specialized"] == ["gain", "on"]
        stage.specialized = 2
        assert stage.play(600, monkeypatch) == ["tuning_promoted", "regression"]
    assert not stage.switch.replanner.plan.guard
    assert {"tuning_started", "tuning_promoted", "tuning_rejected", "regression"} <= {e.kind for e in heard}
    assert stage.stream.profile().calls == 900 == calls(stage.stream, "dsp_biquad")
    assert len(stage.switch._counters) <= 2  # the losers' memory is gone


def test_a_plan_that_is_no_faster_is_rejected(monkeypatch):
    stage = Stage(1)
    assert stage.play(300, monkeypatch) == ["tuning_rejected"] and not stage.stream.receipt["specialized"]


def test_a_new_preset_gets_a_new_plan(monkeypatch):
    stage = Stage(0.5)
    stage.play(300, monkeypatch)
    for each in stage.stream, stage.plain:
        each.set(on=1)
    assert stage.play(1000, monkeypatch).count("tuning_promoted") == 3  # without it, and with it again
    assert "on = 1" in notes(stage.stream)["resting"]


def test_a_stream_that_is_dropped_frees_its_memory_at_once():
    gc.disable()
    try:
        stream = PLAIN.stream(replan=True)
        stream.process(QUIET[:9])
        native = weakref.ref(stream._switch.current.native)
        del stream
        assert native() is None
    finally:
        gc.enable()


def test_plans_are_built_on_another_thread(monkeypatch):
    stream, plain, builders, make = PLAIN.stream(replan=True), PLAIN.stream(), [], executables.build
    stream._switch.replanner = replanner(stream._switch, config=ReplannerConfig(0, 20))
    monkeypatch.setattr(
        executables, "build", lambda *a: builders.append(threading.current_thread()) or make(*a)
    )
    deadline = time.monotonic() + 60
    while len(stream._switch.replanner.receipt()["decisions"]) < 2 and time.monotonic() < deadline:
        assert stream.process(QUIET[:500]).tobytes() == plain.process(QUIET[:500]).tobytes()
        time.sleep(0)
    assert stream.receipt["plan_changes"] and builders and threading.current_thread() not in builders


@pytest.mark.slow
def test_the_commands_on_the_example(tmp_path, monkeypatch, capsys):
    soundfile = needs.module("soundfile")
    monkeypatch.chdir(tmp_path)
    soundfile.write("in.wav", runpy.run_path(str(EXAMPLE))["playing"](0), 48_000, "FLOAT")

    def run(line, status=0):
        assert cli.main([str(EXAMPLE) if word == "E" else word for word in line.split()]) == status
        return "".join(capsys.readouterr())

    assert "fatsimd profile dsp" in run("dsp render E in.wav out.wav --profile", 1)
    assert "give IN" in run("profile dsp E", 1) and "--block" in run("profile dsp E in.wav --block 0", 1)
    assert "the same file as an input" in run("profile dsp E in.wav --trace in.wav", 1)
    assert "fir at multi_effect.py:" in run("profile dsp E in.wav --block 100 -o p.json --trace t.json")
    assert Profile.read("p.json").shapes[128,].calls == 960
    assert len(json.loads(Path("t.json").read_text())["traceEvents"]) > 960
    run("profile dsp E in.wav --block 1000")
    assert "1,056 calls" in run("profile show E")
    assert "cabinet = 1" in run("dsp explain E --profile")
    receipts = []
    for option in "", "--profile", "--profile p.json --param drive=2":
        run(f"dsp render E in.wav out.wav --tail 0 --receipt r.json {option}")
        receipts.append(json.loads(Path("r.json").read_text()))
    assert receipts[0]["output"] == receipts[1]["output"] != receipts[2]["output"]
    assert len(receipts[1]["specialized"]) == 6 and not receipts[2]["specialized"]


def test_a_stream_is_monitored_without_the_models():
    for name in ("starlette", "uvicorn"):
        needs.module(name)
    plan, profile, kinds, refused, reasons, same, has_models = children.python("""
        import http.client, json, sys
        import numpy as np
        from fatsimd import _native
        from fatsimd import dsp
        from fatsimd.server.audio import monitoring

        def ask(method, path, key="secret"):
            connection = http.client.HTTPConnection(url.split("/")[2], timeout=60)
            connection.request(method, "/v1/" + path, headers={"Authorization": f"Bearer {key}"})
            return json.load(connection.getresponse())

        program, audio = dsp.compile(lambda x: dsp.lowpass(x, 99)), np.ones(200, np.float32)
        stream = program.stream(profile="sampled")
        usable = [k for k in _native.info()["kernels"] if k["usable"]]
        kernel = [k["name"] for k in usable if k["op"] == "dsp_biquad"][-1]  # not every set has one
        expected = program.render(audio).tobytes()
        with monitoring(stream, port=0, api_key="secret") as url:
            out = stream.process(audio[:100]).tobytes()
            refused = ask("POST", f"kernels/{kernel}/off", "wrong")["error"]["code"]
            ask("POST", f"kernels/{kernel}/off")
            out += stream.process(audio[100:]).tobytes()
            plan, kinds = ask("GET", "plan"), [event["kind"] for event in ask("GET", "events")["events"]]
            reasons = [line["reason"] for line in plan["kernels"] if line["op"] == "dsp_biquad"]
            found = plan, ask("GET", "profile"), kinds, refused, reasons, out == expected
        print(json.dumps([*found, "fatsimd.llm" in sys.modules]))
    """)
    assert "biquad" in plan["explanation"] and profile["shapes"][0]["calls"] == 2
    assert kinds.count("kernel_switched") == 1 and refused == "invalid_api_key"
    assert "switched_off" in reasons and len(reasons) == 2 and same and not has_models
