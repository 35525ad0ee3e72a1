"""Where a batch runs, what happens when a device fails, and what the receipt says."""

import dataclasses
import itertools
import json
import math

import numpy as np
import pytest

import children
import fatsimd
import gpus
import host_cupy
from fatsimd import cli, dsp, gpu
from fatsimd.devtools.gpu import dsp as suite
from fatsimd.dsp import batches
from fatsimd.dsp.gpu import costs, dispatch, emitter, offload, workers
from fatsimd.dsp.runtime.clips import make_batch
from fatsimd.gpu import calibration, selfcheck
from fatsimd.gpu.calibration import Speeds
from fatsimd.gpu.errors import CompileError, DeviceLostError, DeviceMemoryError, NoDeviceError

CLIPS = [np.random.default_rng(n).uniform(-1, 1, (n, 2)) for n in (5000, 0, 1, 700, 4096, *range(250, 263))]
PARAMS = [{"pole": number / 20} for number in range(len(CLIPS))]
H100 = Speeds(launch=1e-5, byte=1e-10, latency=2e-7, throughput=2e-12)  # invented, of about the right size


def effect(x):
    return dsp.latency(dsp.onepole(x, dsp.param("pole", 0.5, 0, 1)) + dsp.delay(x, 300), 3)


def rendered(backend="auto", **options):
    """Returns the receipt, once the audio has proved whole."""
    result = dsp.compile(effect, backend=backend, **options).render_batch(CLIPS, tail=5, params=PARAMS)
    plain = dsp.compile(effect, backend="vm")
    for got, clip, params in zip(result.audio, CLIPS, PARAMS, strict=True):
        assert got.tobytes() == plain.render(clip, tail=5, params=params).tobytes()
    return json.loads(json.dumps(result.receipt))


@pytest.fixture
def events():
    seen = []
    with fatsimd.subscribe(seen.append) as subscription:
        yield lambda kind: subscription.flush() and [event for event in seen if event.kind == kind]


@pytest.fixture
def fast_gpus(monkeypatch):
    """Two GPUs that any batch is worth sending to."""
    monkeypatch.setenv("FATSIMD_GPU", "cuda")
    monkeypatch.setattr(batches, "OFFLOAD_THRESHOLD", 0)
    monkeypatch.setattr(costs, "cpu_seconds", lambda batch, threads: 100.0)
    monkeypatch.setattr(costs, "speeds", lambda device: H100._replace(byte=1e-4))
    return gpus.devices("cuda")


def lose(monkeypatch, devices, after):
    """Their streams fail from that many waits on."""
    synchronize, waits = host_cupy.Stream.synchronize, itertools.count()

    def failing(stream):
        if stream.device_id in devices and next(waits) >= after:
            raise host_cupy.CUDARuntimeError(719)
        synchronize(stream)

    for device in gpu.devices("cuda"):
        selfcheck.faults(device)
    monkeypatch.setattr(host_cupy.Stream, "synchronize", failing)


@pytest.mark.parametrize("api", gpu.APIS)
def test_a_batch_is_spread_over_two_devices(api):
    gpus.devices(api)
    receipt = rendered(api)
    shares = [device["clips"] for device in receipt["offload"]["devices"]]
    assert len(shares) == 2 and min(shares) > 0 and sum(shares) == len(CLIPS)
    assert (receipt["backend"], receipt["offload"]["reason"], receipt["offload"]["cpu_clips"]) == (
        api,
        "requested",
        0,
    )
    assert {kernel["effective"].rpartition(".")[2] for kernel in receipt["kernels"]} == {
        f"{api}:0",
        f"{api}:1",
    }


def test_an_array_in_many_parts_and_transfers(monkeypatch):
    gpus.devices("cuda")
    monkeypatch.setattr(dispatch, "_PINNED", 2 * 256 * 8)
    clips = np.random.default_rng(0).uniform(-1, 1, (21, 600, 2))
    clips[7, 9, 1] = np.nan
    with pytest.warns(RuntimeWarning, match="1 input and 248 output"):
        got = dsp.compile(effect, backend="cuda").render_batch(clips).audio
    with pytest.warns(RuntimeWarning, match="1 input and 248 output"):
        assert got.tobytes() == dsp.compile(effect, backend="vm").render_batch(clips).audio.tobytes()


def test_the_default_back_end_offloads_and_says_why(fast_gpus):
    receipt = rendered()
    assert receipt["backend"] == "cuda" and receipt["offload"]["reason"] == "faster"
    assert (
        "100 s on the CPU" in receipt["offload"]["note"] and "bound by transfer" in receipt["offload"]["note"]
    )
    assert rendered("vm")["offload"]["devices"] == []


def test_no_gain(fast_gpus, monkeypatch, events):
    monkeypatch.undo()
    monkeypatch.setattr(batches, "may_offload", lambda *_: True)
    monkeypatch.setenv("FATSIMD_GPU", "cuda:0")
    receipt = rendered()
    assert receipt["backend"] == "vm" and receipt["offload"]["reason"] == "no_gain" and not events("fallback")
    monkeypatch.setattr(calibration, "_measured", {})
    monkeypatch.delattr(calibration, "_measure")
    assert all(0 < seconds < 1 for seconds in calibration.speeds(fast_gpus[0]))


def test_the_forecast_follows_parallelism_latency_and_transfers(fast_gpus, monkeypatch):
    def forecast(function, clips, frames, devices=fast_gpus[:1]):
        executable = dsp.compile(function)._executable(2)
        batch = dataclasses.replace(make_batch(executable, [], 0, None), lengths=[frames] * clips)
        return costs.best_devices(batch, offload.code_for(executable, batch.lengths), devices)

    monkeypatch.setattr(costs, "speeds", lambda device: H100)
    one, many = (forecast(suite.reverb.effect, clips, (1 << 34) // clips)[1] for clips in (1, 4096))
    assert (one.bound, many.bound) == ("latency", "transfer") and one.seconds > 50 * many.seconds
    assert forecast(suite.convolution.effect, 1, 1 << 30)[1].latency == 0
    assert len(forecast(effect, 4096, 1 << 20, fast_gpus)[0]) == 2
    monkeypatch.setattr(costs, "speeds", lambda device: H100._replace(byte=1e-10 if device.index else 1e-8))
    assert forecast(effect, 4096, 1 << 20, fast_gpus)[0] == fast_gpus[1:]


def test_a_cpu_device_is_no_gain(fast_gpus, monkeypatch):
    monkeypatch.setenv("FATSIMD_GPU", "opencl")
    gpus.devices("opencl")
    assert "devices are CPUs" in rendered()["offload"]["note"]


def test_a_small_render_imports_nothing_of_this():
    script = """
        import json, sys, numpy
        from fatsimd import dsp
        program = dsp.compile(dsp.reverb)
        program.render(numpy.zeros(100_000))
        reason = program.render_batch(numpy.zeros((9, 20_000))).receipt["offload"]["reason"]
        print(json.dumps([reason, [name for name in sys.modules if "gpu" in name or "opencl" in name]]))
    """
    assert children.python(script) == ["too_small", []]


FAILURES = {
    NoDeviceError: lambda patch: patch.setattr(gpu, "_discover", lambda api: "there is no working driver"),
    CompileError: lambda patch: patch.setattr(emitter, "_KERNELS", "#error refused\n"),
    DeviceMemoryError: lambda patch: patch.setattr(host_cupy, "MEMORY", 1000),
    DeviceLostError: lambda patch: lose(patch, {0, 1}, after=8),
}


@pytest.mark.parametrize("error", FAILURES)
def test_a_failure_falls_back_unless_the_back_end_was_named(error, fast_gpus, monkeypatch, events):
    assert not any(map(selfcheck.faults, fast_gpus))
    FAILURES[error](monkeypatch)
    why = rendered()["offload"]
    assert why["reason"] == error.reason == events("fallback")[-1].details["reason"]
    assert why["cpu_clips"] + sum(device["clips"] for device in why["devices"]) == len(CLIPS)
    assert 0 < why["cpu_clips"] <= len(CLIPS) - (error is DeviceLostError)
    with pytest.raises(error):
        rendered("cuda")


def test_another_device_takes_over(fast_gpus, monkeypatch, events):
    lose(monkeypatch, {0}, after=3)
    why = rendered("cuda")["offload"]
    assert why["cpu_clips"] == 0 and "cudaError 719" in why["devices"][0]["failure"]
    assert "Another device" in events("fallback")[0].message


def test_a_device_that_fails_the_self_check_needs_fast_numerics(fast_gpus, monkeypatch):
    monkeypatch.setattr(selfcheck, "faults", lambda device: ["division differs"])
    assert "division differs" in rendered()["offload"]["note"]
    with pytest.raises(NoDeviceError, match='needs numerics="fast"'):
        dsp.compile(effect, backend="cuda")
    receipt = rendered(numerics="fast")
    assert (receipt["backend"], receipt["numerics_mode"]) == ("cuda", "fast")


def test_group_sizes_are_tuned_once_and_change_no_bit(fast_gpus, monkeypatch, events):
    def seconds(run):
        run()
        return abs(math.log2(run.args[0]) - 6) + 1

    monkeypatch.setenv("FATSIMD_GPU", "cuda:0")
    monkeypatch.setattr(dispatch, "TUNED_FROM", 0)
    monkeypatch.setattr(workers, "_GROUP_SIZES", (32, 64, 128))
    monkeypatch.setattr(calibration, "best_seconds", seconds)
    for setting, size in ("off", 32), ("on", 64), ("on", 64):
        monkeypatch.setenv("FATSIMD_TUNE", setting)
        assert rendered("cuda")["offload"]["devices"][0]["group_size"] == size
    assert len(events("tuning_started")) == len(events("tuning_promoted")) == 1


def test_the_command_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setenv("FATSIMD_GPU", "cuda:0")
    gpus.devices("cuda")
    monkeypatch.setattr(calibration, "speeds", lambda device, afresh: H100)
    monkeypatch.setattr(suite, "EFFECTS", {"effect": effect})
    monkeypatch.setitem(suite._VERIFIED, "small", (2, 300))
    words = ["gpu", "--only", "verify", "--suite", "dsp", "--size", "small"]
    assert cli.main(words) == 0 and "FAILED" not in capsys.readouterr().out
    monkeypatch.setattr(emitter, "_KERNELS", emitter._KERNELS.replace("a + b;", "a + b * 1.0000001f;"))
    assert cli.main(words) == 1 and "FAILED: clip 0, frame" in capsys.readouterr().out
    monkeypatch.setenv("FATSIMD_GPU", "off")
    assert cli.main(words) == 1 and "FATSIMD_GPU=off" in capsys.readouterr().err
