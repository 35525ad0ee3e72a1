"""`fatsimd tme`: the published projections, the formula, and this machine. Nothing asserts a time."""

import json
from xml.etree import ElementTree

import pytest

import fatsimd
from fatsimd.cli import main
from fatsimd.devtools.tme import local
from fatsimd.devtools.tme.model import Device, Emulation, Figure, Kernel, crossover, emulated, native
from fatsimd.devtools.tme.report import make_report
from rationals import at_most

TOY = Device("toy", Figure(10, ""), Figure(400, ""), Figure(5, ""))


def test_the_papers_projections_follow_from_the_devices():
    devices = {
        device["name"]: device for device in make_report(["B300", "Rubin R200", "h100", "b200"])["devices"]
    }
    b300, rubin = devices["B300"], devices["Rubin R200"]
    assert (b300["float64"]["value"], round(b300["ridge"], 2)) == (1.3e12, 0.16)
    paper, fp64, rounded = b300["emulations"]
    assert (paper["alpha"], paper["beta"], paper["ceiling"], rubin["emulations"][0]["ceiling"]) == (
        10,
        1,
        500e12,
        400e12,
    )
    assert [row["speedup"] for row in paper["kernels"]] == pytest.approx([380, 24, 3.1, 1.2], rel=0.03)
    assert [row["emulated"]["bound"] for row in paper["kernels"]] == ["compute", "memory", "memory", "memory"]
    assert [rubin["memory_bound_ratio"][name] for name in ("B300", "H100")] == pytest.approx(
        [2.75, 6.6], rel=0.01
    )
    assert 30 < fp64["alpha"] < rounded["alpha"] < 60 and fp64["alpha"] % 3 == 0
    assert {device["kind"] for device in devices.values()} == {"projection"}


def test_the_formula_by_hand():
    kernel = Kernel("", intensity=8, operations=100)
    assert native(TOY, kernel) == (10, "compute") and native(TOY, kernel._replace(intensity=1)) == (
        5,
        "memory",
    )
    # An operation takes 1/100 s of the units, 1/20 of memory, and 1/50 of rebuilding.
    for overlaps, seconds in ((True, 0.07), (False, 0.08)):
        how = Emulation("", alpha=4, beta=2, gamma=2, overlaps=overlaps)
        assert emulated(TOY, how, kernel) == (pytest.approx(1 / seconds), "memory")
        meeting = kernel._replace(intensity=crossover(TOY, how, kernel))
        assert emulated(TOY, how, meeting).per_second == pytest.approx(native(TOY, meeting).per_second)
    assert crossover(TOY, Emulation("", alpha=41), kernel) is None


@pytest.mark.skipif(fatsimd.isa() in ("scalar", "sse41"), reason="the model starts from the peak of FMA")
def test_a_prediction_does_not_depend_on_the_timing_that_checks_it(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(local, "_TIMING_SECONDS", 0)
    monkeypatch.setattr(local, "_LIMIT_SECONDS", 0)
    monkeypatch.setattr(local, "streamed_bytes", lambda: 1 << 20)
    calibration = local.calibrate(1)
    monkeypatch.setattr(local, "calibrate", lambda threads: calibration)
    predicted = set()
    for seconds in (1, 2):
        monkeypatch.setattr(local, "measured_seconds", lambda n, threads, seconds=seconds: seconds)
        assert not main(["tme", "--device", "local", "--sizes", "2048", "--json"])
        (check,) = json.loads(capsys.readouterr().out)["devices"][0]["checks"]
        assert check["error"] == check["predicted_seconds"] / seconds - 1
        predicted.add(check["predicted_seconds"])
    assert len(predicted) == 1 and 8 <= calibration.alpha <= 24

    assert not main(["tme", "--plot", str(tmp_path / "tme.svg")])
    printed = capsys.readouterr().out
    assert all(
        words in printed for words in ("B300: projection", "385x", "This machine: measured", "n = 1024")
    )
    assert len(ElementTree.parse(tmp_path / "tme.svg").findall("{*}polyline")) == 4 * 4 + 2


def test_refusals(capsys, tmp_path):
    for words, message in (
        (["--device", "a100"], "h100, b200, b300, r200, local"),
        (["--sizes", "0"], "a size is 0"),
        (["--plot", str(tmp_path)], "is a directory"),
    ):
        assert main(["tme", *words]) == 1 and message in capsys.readouterr().err
    with at_most("scalar"):
        assert main(["tme", "--device", "local"]) == 1 and "no FMA" in capsys.readouterr().err
