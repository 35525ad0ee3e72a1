"""dsp.verify passes what is right, also where float32 drifts, and fails planted faults."""

import importlib
import json
from dataclasses import replace

import numpy as np
import pytest

import fatsimd
import needs
from fatsimd import dsp
from fatsimd.dsp import passes, verification

NOISE = np.random.default_rng(0).uniform(-1, 1, 2000).astype(np.float32)


@pytest.fixture
def vm_only(monkeypatch):
    monkeypatch.setattr(verification, "_BACKENDS", ("vm",))
    monkeypatch.setattr(verification, "_MOST_BLOCKS", 10)


def plant(monkeypatch, old, new, when=lambda options: True):
    """A compiler that gets one constant wrong."""
    optimize = passes.optimize

    def faulty(graph, options):
        nodes = [
            node._replace(attr=np.where(node.attr == np.float32(old), np.float32(new), node.attr))
            if node.op == "const" and when(options)
            else node
            for node in graph.nodes
        ]
        return optimize(replace(graph, nodes=tuple(nodes)), options)

    monkeypatch.setattr(passes, "optimize", faulty)


def rows(report):
    return {row["name"]: row for row in report["signals"]}


def test_the_figures_of_a_cubic(vm_only):
    report = dsp.verify(dsp.compile(lambda x: x + 0.25 * x**3), seconds=0.1)
    found = rows(json.loads(json.dumps(report, allow_nan=False)))
    assert report["ok"] and len(found) == 11 and {row["status"] for row in found.values()} == {"passed"}
    third = 0.25 * 0.5**3 / 4  # sin^3 = (3 sin - sin 3x) / 4
    for key in ("thd_n_db", "reference_thd_n_db"):
        assert found["sine"][key] == pytest.approx(20 * np.log10(third / (0.5 + 3 * third)), abs=0.1)
    assert 140 < found["noise"]["snr_db"] < 160
    assert 0 < found["noise"]["rms_error"] < found["noise"]["max_error"] < 1e-7
    assert [found[name]["non_finite"] for name in ("noise", "nan", "inf")] == [0, 1, 2]


DRIFTING = {
    "a phase": lambda x: 0.7 * dsp.phasor(4800),
    "a low filter": lambda x: 0.7 * dsp.biquad(x, 1e-4, 0, 0, -1.9995, 0.99951),
    "chaos": lambda x: 0.7 * (y := dsp.feedback()).define(1 - 1.9 * dsp.delay(y) * dsp.delay(y)),
    "a computed pitch": lambda x: 0.7 * dsp.saw(900 * dsp.exp(x + 2)),
}


@pytest.mark.parametrize("name", DRIFTING)
def test_float32s_drift_passes_and_a_small_fault_beside_it_fails(name, vm_only, monkeypatch):
    program = dsp.compile(DRIFTING[name])
    assert rows(dsp.verify(program, NOISE))["audio"]["status"] == "rounding"
    assert not dsp.verify(program, NOISE, min_snr=100)["ok"]
    plant(monkeypatch, 0.7, 0.707 if name == "a computed pitch" else 0.7001)
    assert "more than float32" in rows(dsp.verify(dsp.compile(DRIFTING[name]), NOISE))["audio"]["faults"][0]


def test_a_false_nan_fails(vm_only, monkeypatch):
    plant(monkeypatch, 1, 0.9)
    report = dsp.verify(dsp.compile(lambda x: x + 1e-20 * dsp.sqrt(x + 1)), NOISE)
    assert "one side only" in rows(report)["audio"]["faults"][0]


def test_fixed_parameters_and_fast_numerics(vm_only):
    def effect(x):
        return dsp.onepole(x / 3, 0.5) * dsp.param("gain", 1) + x * 0

    assert dsp.verify(dsp.compile(effect, fixed={"gain": 2}, numerics="fast"), seconds=0.01)["ok"]


def test_a_back_end_that_differs_by_a_bit_fails(monkeypatch):
    needs.program("cc")
    monkeypatch.setattr(verification, "_BACKENDS", ("vm", "c", "absent"))
    plant(monkeypatch, 0.7, 0.70000005, lambda options: options.compiled)
    report = dsp.verify(dsp.compile(lambda x: dsp.onepole(x, 0.7)), NOISE[:100])
    assert report["backends"] == ["vm", "c"] and list(report["backends_not_run"]) == ["absent"]
    assert not report["ok"]
    assert all(fault.startswith("on c ") for fault in rows(report)["audio"]["faults"])


def test_a_dependence_on_the_block_size_fails(vm_only, monkeypatch):
    process = verification.process
    monkeypatch.setattr(verification, "process", lambda stream, x: process(stream, x) * (1 + (len(x) == 64)))
    (fault,) = rows(dsp.verify(dsp.compile(lambda x: x), NOISE))["audio"]["faults"]
    assert fault == "on vm in blocks of 64, 640 frames differ, from frame 0"


def test_golden_files(vm_only, tmp_path, monkeypatch):
    path = tmp_path / "golden.npz"

    def verify(gain, rate=48_000, **options):
        return dsp.verify(dsp.compile(lambda x: gain * x, rate), seconds=0.002, golden=path, **options)

    with pytest.raises(fatsimd.Error, match="make it with --update"):
        verify(0.7)
    assert verify(0.7, update=True)["golden"]["status"] == "updated"
    assert verify(0.7)["golden"] == {"status": "matches", "changes": []}
    changed = verify(0.70000005)
    assert not changed["ok"] and changed["golden"]["changes"][0].startswith("impulse: 1 frames differ")
    with pytest.raises(fatsimd.Error, match="48000"):
        verify(0.7, 44_100)

    good = path.read_bytes()
    plant(monkeypatch, 0.6, 0.5)
    assert verify(0.6, update=True)["golden"]["status"] == "not updated" and path.read_bytes() == good
    np.savez(path, fatsimd_golden=2)
    with pytest.raises(fatsimd.Error, match="version 2"):
        verify(0.7)
    for bad in (b"", b"RIFF", good[:-50], good[:300] + bytes(100) + good[400:]):
        path.write_bytes(bad)
        for update in (False, True):
            with pytest.raises(fatsimd.Error, match="damaged"):
                verify(0.7, update=update)
        assert path.read_bytes() == bad


BLOCKS = {
    "dynamics": lambda x: [dsp.compressor(x), dsp.limiter(4 * x), dsp.waveshaper(x, 12)],
    "envelopes": lambda x: [dsp.envelope(x), dsp.adsr(x)],
    "filters": lambda x: [dsp.highpass(x, 20), dsp.notch(x, 101, 30), dsp.low_shelf(x, 60, 12)],
    "swept filters": lambda x: [*dsp.svf(x, 1000 + 900 * dsp.sine(9), 10), dsp.ladder(x, 800, 1.1)],
    "oscillators": lambda x: [each(dsp.midi_to_hz(69 + x)) for each in (dsp.sine, dsp.square, dsp.triangle)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS)
def test_the_librarys_blocks_pass(name, vm_only):
    assert dsp.verify(dsp.compile(BLOCKS[name]), seconds=0.05)["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["filter_bank", "synthesizer", "reverb", "channel_strip", "convolution"])
def test_the_examples_pass(name, vm_only):
    effect = importlib.import_module(f"fatsimd.devtools.examples.{name}").effect
    assert dsp.verify(dsp.compile(effect), seconds=0.08)["ok"]
