"""Profiles: their sums, their files, their drift, and the timing of a real plan."""

import json
import os
import subprocess
import sys
from array import array
from dataclasses import replace

import pytest

import fatsimd
from fatsimd.core.planner import Operation, external, make_plan
from fatsimd.tuning.profiles import cache as profile_cache
from fatsimd.tuning.profiles.plan_profiler import PlanProfiler
from fatsimd.tuning.profiles.profile import Profile, stored_profile, to_document, to_json, to_trace
from fatsimd.tuning.profiles.recorder import Recorder
from fatsimd.tuning.profiles.replanner import drift
from fatsimd.tuning.profiles.tables import MAX_ROWS, MAX_SPANS, Cost, Rate, Span, bucket

ECHO = Profile(
    "écho.py",
    ("frames",),
    {(64,): Cost(3, 3000), (512,): Cost(1, 1000)},
    {("delay", 64): Cost(3, 2000), ("delay", 512): Cost(1, 250), ("tanh", 64): Cost(3, 750)},
    {"gate": Rate(100, 10_000)},
    {"gain": Rate(0, 4)},
    (Span("delay", 0, 5000, 700),),
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FATSIMD_CACHE", str(tmp_path))


def test_profiles_add_up_and_subtract():
    other = Profile(ECHO.subject, ECHO.axes, {(64,): Cost(2, 5), (7,): Cost(1, 9)}, {}, {"gate": Rate(1, 2)})
    both = ECHO + other
    assert both.shapes == {(64,): (5, 3005), (512,): (1, 1000), (7,): (1, 9)}
    assert (both.conditions, both.spans) == ({"gate": (101, 10_002)}, ECHO.spans)
    assert both.since(ECHO) == other
    with pytest.raises(fatsimd.Error, match="cannot be merged"):
        ECHO + replace(ECHO, subject="another")


def test_a_table_is_bounded_and_keeps_what_matters():
    wide = replace(ECHO, shapes={(size,): Cost(1, size) for size in range(1, MAX_ROWS + 11)})
    assert min((wide + wide).shapes) == (11,)


def test_buckets():
    assert [bucket(size) for size in (1, 16, 17, 24, 25, 33, 480, 513)] == [1, 16, 24, 24, 32, 48, 512, 768]


def test_drift():
    assert drift(ECHO, ECHO.scaled(1000)) == 0
    assert drift(ECHO, replace(ECHO, shapes={(63,): Cost(1, 1), (512,): Cost(1, 3)})) == pytest.approx(0.5)
    assert drift(ECHO, replace(ECHO, shapes={(8,): Cost(1, 1)})) == 1
    assert drift(ECHO, replace(ECHO, conditions={"gate": Rate(9100, 10_000)})) == pytest.approx(0.9, abs=0.02)
    assert drift(ECHO, replace(ECHO, conditions={"gate": Rate(1, 1)})) == 0  # one test says nothing
    assert drift(ECHO, replace(ECHO, parameters={"gain": Rate(1, 400)})) == 1


def test_views():
    lines = [line.split() for line in str(ECHO).splitlines()]
    assert ["delay", "4", "0.00", "0.6", "75.0%"] in lines
    assert ["gate", "100", "10,000", "1.0%"] in lines and ["gain", "0", "4", "0.0%"] in lines
    span = {"name": "delay", "ph": "X", "pid": 1, "tid": 0, "ts": 0, "dur": 0.7}
    assert to_trace(ECHO)["traceEvents"][1:] == [span]
    with pytest.raises(fatsimd.Error, match="no spans"):
        to_trace(replace(ECHO, spans=()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_profile_back(encoding, tmp_path):
    (tmp_path / "p.json").write_text(to_json(ECHO), encoding)
    assert Profile.read(tmp_path / "p.json") == ECHO


def test_a_profile_prints_saves_and_stores_itself(tmp_path):
    ECHO.save(tmp_path / "p.json")
    ECHO.save()
    assert fatsimd.Profile.read(tmp_path / "p.json") == stored_profile(ECHO.subject) == ECHO
    assert all(site in str(ECHO) for site in ECHO.sites()) and "Cost(" not in str(ECHO)
    with pytest.raises(fatsimd.Error, match="cannot be written"):
        ECHO.save(tmp_path / "absent/p.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema": 2}, "has schema 2"),
        ({"kind": None}, "no profile"),
        ({"axes": ["rows", "depth"]}, "axes"),
        ({"shapes": [{"sizes": [1], "calls": 1}]}, "nanoseconds"),
        ({"shapes": [{"sizes": [1], "calls": 1, "nanoseconds": 10**400}]}, "no possible count"),
        ({"conditions": [{"name": "x", "held": 2, "tested": 1}]}, "no possible count"),
        ({"operations": 3}, "damaged"),
        ({"spans": [["x", 1]]}, "damaged"),
    ],
)
def test_a_damaged_file_is_named(change, message, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(to_document(ECHO) | change))
    with pytest.raises(fatsimd.Error, match=f"p.json: .*{message}"):
        Profile.read(tmp_path / "p.json")


def test_processes_that_store_at_once_lose_nothing(tmp_path):
    (tmp_path / "p.json").write_text(to_json(ECHO))
    script = "from fatsimd import Profile\nfor _ in range(20): Profile.read('p.json').save()"
    writers = [subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert stored_profile(ECHO.subject).shapes == {(64,): (180, 180_000), (512,): (60, 60_000)}


def test_the_store_is_bounded_fades_and_survives_damage(tmp_path):
    replace(ECHO, shapes={(1,): Cost(1000, 36_000 * 10**9)}, parameters={"gain": Rate(1, 1000)}).save()
    ECHO.save()
    assert stored_profile().shapes[1,] == (100, 3600 * 10**9) and stored_profile().parameters["gain"] == (
        1,
        104,
    )
    (path,) = tmp_path.glob("profiles/*.json")
    path.write_text("{")
    assert stored_profile(ECHO.subject) is None
    ECHO.save()
    assert stored_profile(ECHO.subject) == ECHO
    os.utime(path, (0, 0))
    for number in range(32):
        replace(ECHO, subject=str(number)).save()
    assert stored_profile(ECHO.subject) is None
    assert (profile_cache.forget("7"), profile_cache.forget("7"), profile_cache.forget()) == (1, 0, 31)


def timed(sampled, executions):
    """`add` is long, `scale` is short and comes twice, and `gelu` has no rows."""
    x, none = external(1 << 14), external(1)
    scale = Operation("scale", x, (x,), {"width": 1, "value": 1.0})
    operations = [scale, Operation("add", x, (x, x), {"width": x.width}), scale]
    operations.append(Operation("gelu", x, (x,), {"width": 1}, none))
    run = make_plan(operations, 2).start(1, {x: bytearray(8 * x.width), none: array("i", [0, 0])})
    recorder = Recorder("work", ("rows",))
    profiler = PlanProfiler(recorder, operations, tuple, sampled)
    for index in range(executions):
        profiler.execute(run, 1 + index % 2)
        if index == 50:
            recorder.profile()  # reading it midway counts nothing twice
    return recorder.profile()


@pytest.mark.parametrize("sampled", [False, True])
def test_a_plan_is_timed_by_site(sampled):
    profile = timed(sampled, 2 * 97)  # which ends on a sampled execution of each size
    assert {sizes: cost.calls for sizes, cost in profile.shapes.items()} == {(1,): 97, (2,): 97}
    assert {site: cost.calls for site, cost in profile.sites(2).items()} == {"add": 97, "scale": 194}
    assert len(profile.spans) == (0 if sampled else 4 * 194)


def test_spans_are_real_and_bounded():
    profile = timed(False, 10)
    batch, *parts = profile.spans[:4]
    assert [span.name for span in (batch, *parts)] == ["batch of 1", "scale", "add", "scale"]
    assert [span.start for span in parts] == [batch.start, *(s.start + s.nanoseconds for s in parts[:2])]
    adds = sum(span.nanoseconds for span in profile.spans if span.name == "add")
    assert adds == profile.sites()["add"].nanoseconds < 1e9 * profile.seconds
    assert MAX_SPANS / 2 < len(timed(False, MAX_SPANS // 3).spans) <= MAX_SPANS
