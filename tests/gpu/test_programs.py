"""Audio programs give the default back end's bits through OpenCL and CUDA."""

import dataclasses
import json

import numpy as np
import pytest

import children
import gpus
from dsp.programs import awkward_audio, random_program, run, showcase
from fatsimd import dsp
from fatsimd.devtools.gpu import dsp as suite
from fatsimd.dsp import ir
from fatsimd.dsp.gpu import emitter, offload, stages

pytestmark = pytest.mark.filterwarnings("ignore:.*NaN or infinite")


@pytest.fixture(autouse=True)
def _one_device_and_short_spans(monkeypatch):
    """Each device would compile for itself, and short clips must go round every ring."""
    monkeypatch.setattr(offload, "_SHORT_SPAN", 512)
    monkeypatch.setenv("FATSIMD_GPU", "cuda:0,opencl:0")


def agrees(api, function, audio):
    gpus.devices(api)
    cpu, device = (dsp.compile(function, channels=audio.shape[1], backend=name) for name in ("vm", api))
    return device.render(audio, tail=9).tobytes() == cpu.render(audio, tail=9).tobytes()


def differing(api, seeds):
    cases = {seed: random_program(seed) for seed in seeds}
    return [
        seed
        for seed, (f, channels) in cases.items()
        if not agrees(api, f, awkward_audio(seed, 1300, channels))
    ]


def inexact_in_ptx(function, channels):
    executable = dsp.compile(function, channels=channels)._executable(channels)
    return gpus.inexact_instructions(gpus.ptx(offload.code_for(executable, [1]).source))


def test_every_kind_of_kernel_over_several_spans():
    assert agrees("cuda", showcase, awkward_audio(0, 3000, 2))


def test_random_programs():
    assert not differing("cuda", range(3))


@pytest.mark.slow
@pytest.mark.parametrize(("api", "seeds"), [("cuda", range(100, 130)), ("opencl", range(200, 210))])
def test_many_random_programs(api, seeds):
    assert not differing(api, seeds)


@pytest.mark.slow
def test_nvrtc_neither_fuses_nor_approximates():
    cases = [(f, 0 if name == "synthesizer" else 2) for name, f in suite.EFFECTS.items()]
    assert not [case for case in (*cases, *map(random_program, range(200, 210))) if inexact_in_ptx(*case)]


def test_a_stream_with_moving_parameters():
    gpus.devices("cuda")
    audio, blocks = awkward_audio(0, 1500, 2), (1, 64, 300, 7, 600)
    cpu, device = (dsp.compile(showcase, backend=name).stream(2) for name in ("vm", "cuda"))
    expected = run(cpu, audio)
    assert run(device, audio, blocks) == expected and device.faults == cpu.faults
    device.reset()
    assert run(device, audio) == expected
    assert {kernel["isa"] for kernel in device.receipt["kernels"]} == {device.receipt["backend"]} == {"cuda"}


def test_delays_of_invariants_and_a_cycle_of_only_a_delay():
    def effect(x):
        level = dsp.param("level", [0.5, -2], -3, 3)
        return dsp.stack([dsp.delay(dsp.stack([level * 3, x, 4]), 5), dsp.convolve(level[0], np.ones(200))])

    assert agrees("cuda", effect, awkward_audio(1, 400, 1))
    nodes = ir.Node("input", (), 1, 0), ir.Node("delay", (1,), 1, 3), ir.Node("add", (0, 1), 1)
    graph = ir.Graph(nodes, (2,), 1, 48_000, {})
    assert dsp.compile(graph, backend="cuda").render(np.ones(9)).tolist() == [1] * 9


def test_planted_faults_are_seen(monkeypatch):
    def effect(x):
        return dsp.sum(dsp.onepole(x, [0.1, 0.5, 0.7, 0.9]))

    audio = awkward_audio(1, 300, 1)
    with monkeypatch.context() as patch:
        patch.setattr(emitter, "_tree", lambda term, lanes: "+".join(map(term, range(lanes))))
        assert not agrees("cuda", effect, audio)
    monkeypatch.setattr(emitter, "_KERNELS", f"#undef BARRIER\n#define BARRIER()\n{emitter._KERNELS}")
    assert not agrees("cuda", effect, audio)


@pytest.mark.slow
def test_what_can_spread_over_time_does():
    def kinds(function):
        found = offload.code_for(dsp.compile(function)._executable(1), [1]).stages[1:]
        return [(stage.sliced, bool(stage.convolutions)) for stage in found]

    assert kinds(lambda x: dsp.tanh(dsp.convolve(x, np.ones(999)))) == [(True, True), (True, False)]
    assert kinds(lambda x: dsp.convolve(dsp.onepole(x, 0.5), np.ones(9))) == [(False, False), (True, False)]
    loop = offload.code_for(dsp.compile(suite.reverb.effect)._executable(2), [1]).stages[1].loop
    assert not any(isinstance(step, stages.TileLoop) for steps in loop.rounds for step in steps)
    assert min(phase.lanes for phase in loop.phases() if phase.kind == "serial") >= 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["filters", "dynamics", "sources", "loops", "reverb"])
def test_the_library_with_work_groups(name, monkeypatch):
    monkeypatch.setitem(suite._VERIFIED, "small", (2, 1200))
    assert suite.check_effect(name, gpus.devices("cuda"), "small").fault is None


@pytest.mark.slow
def test_opencl_with_work_groups(monkeypatch):
    [device] = gpus.devices("opencl")
    monkeypatch.setattr(device, "traits", dataclasses.replace(device.traits, is_cpu=False))
    assert suite.check_effect("reverb", [device], "small").fault is None


@pytest.mark.slow
def test_the_command_checks_and_measures_opencl():
    gpus.devices("opencl")
    report = json.loads(children.output(*children.COMMAND, "gpu", "--json", "--suite", "dsp"))
    assert report["ok"] and {f"dsp: {name}" for name in suite.EFFECTS} < {c["name"] for c in report["checks"]}
    reverbs = report["figures"][0]
    assert reverbs["target"] == 50 and reverbs["met"] is None and not reverbs["on_gpu"]
