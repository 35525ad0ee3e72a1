"""The devices, their dialect and their failures."""

import threading

import numpy as np
import pytest

import children
import gpus
import host_cupy
from fatsimd import gpu
from fatsimd._errors import ArgumentError
from fatsimd.gpu import selfcheck
from fatsimd.gpu.errors import CompileError, DeviceLostError, DeviceMemoryError, NoDeviceError

DIALECT = """
CONSTANT int32_t OFFSETS[2] = {0, 1};
FUNCTION float mirrored(IN_SHARED const float *row) { return row[GROUP_SIZE - 1 - IN_GROUP]; }
KERNEL mirror(GLOBAL const float *RESTRICT x, GLOBAL uint64_t *out, uint64_t factor) {
    SHARED float row[8];
    row[IN_GROUP] = x[ITEM];
    BARRIER();
    uint64_t bits = double_bits(bits_double(double_bits(bits_float(float_bits(mirrored(row))))));
    out[ITEM] += multiply_high64(bits, factor) + leading_zeros64(bits) + OFFSETS[GROUP];
}
"""


@pytest.fixture(params=gpu.APIS)
def device(request):
    return gpus.devices(request.param)[-1]


def test_nvrtc_runs_on_a_thread_of_its_own(monkeypatch):
    """It changes the locale of the thread that calls it."""
    device, threads, original = gpus.devices("cuda")[-1], [], host_cupy.compile_using_nvrtc

    def watched(*arguments):
        threads.append((threading.current_thread(), host_cupy.Device().id))
        return original(*arguments)

    monkeypatch.setattr(host_cupy.cuda.compiler, "compile_using_nvrtc", watched)
    device.compile("KERNEL nothing(int32_t n) {}")
    ((thread, current),) = threads
    assert thread is not threading.current_thread() and current == device.index


def test_one_source_runs_on_both(device):
    x, out = device.pinned(64).view(np.float32), np.empty(16, np.uint64)
    x[:] = np.arange(16) / 4
    queue, source, result = device.queue(), device.buffer(64), device.buffer(128)
    queue.write(source, x)
    queue.zero(result)
    queue.launch(device.compile(DIALECT)["mirror"], 2, 8, source, result, np.uint64(3 << 60))
    queue.read(out, result)
    queue.finish()
    bits = x.reshape(2, 8)[:, ::-1].astype(np.float64).view(np.uint64).ravel().tolist()
    assert out.tolist() == [(3 * b >> 4) + 64 - b.bit_length() + i // 8 for i, b in enumerate(bits)]


def test_failures_have_their_types(device):
    with pytest.raises(CompileError, match=rf"{device.label} .* cannot compile.*nonsense"):
        device.compile("KERNEL broken(GLOBAL float *x) { *x = nonsense; }")
    with pytest.raises(DeviceMemoryError, match="out of memory"):
        device.buffer(device.traits.largest_buffer + 4)
    queue, buffer = device.queue(), device.buffer(128)
    with pytest.raises(DeviceLostError, match=device.label):
        queue.launch(device.compile(DIALECT)["mirror"], 1, 1 << 20, buffer, buffer, np.uint64(0))
        queue.finish()


def test_the_self_check_passes_once(device, monkeypatch):
    assert selfcheck.faults(device, afresh=True) == []
    monkeypatch.delattr(selfcheck, "_run")
    assert selfcheck.faults(device) == []


@pytest.mark.parametrize(
    ("honest", "planted", "fault"),
    [
        ("b * c + a", "fmaf(b, c, a)", "separate rounding"),
        ("a / b", "a * (1 / b)", "division differs"),
        ("a * b", "fabsf(a * b) < 0x1p-126f ? 0 * (a * b) : a * b", "multiplication"),
    ],
)
def test_the_self_check_sees_planted_faults(honest, planted, fault, monkeypatch):
    source = selfcheck.source().replace(honest, planted)
    monkeypatch.setattr(selfcheck, "source", lambda: source)
    [found] = selfcheck.faults(gpus.devices("cuda")[0])
    assert fault in found


def test_nvrtc_neither_fuses_nor_approximates():
    source = selfcheck.source() + DIALECT
    assert not gpus.inexact_instructions(gpus.ptx(source))
    assert {"fma.rn.ftz.f32", "sqrt.approx.ftz.f32"} <= gpus.inexact_instructions(
        gpus.ptx(source, ["--use_fast_math"])
    )


def test_choosing_devices(monkeypatch):
    assert len(gpus.devices("cuda")) == 2
    monkeypatch.setenv("FATSIMD_GPU", "cuda:1, opencl")
    assert [device.label for device in gpu.devices("cuda")] == ["cuda:1"]
    for setting, error in {"off": NoDeviceError, "cuda:7": NoDeviceError, "on": ArgumentError}.items():
        monkeypatch.setenv("FATSIMD_GPU", setting)
        with pytest.raises(error, match="FATSIMD_GPU"):
            gpu.devices("cuda")


def test_without_a_driver_or_a_package_the_error_says_what_to_install(tmp_path):
    gpus.devices("opencl")
    script = """
        import json, os, sys
        import fatsimd
        imported = [name for name in sys.modules if "gpu" in name]
        from fatsimd import gpu
        sys.modules["cupy"] = None
        def why(api):
            try:
                gpu.devices(api)
            except gpu.NoDeviceError as error:
                return str(error)
        print(json.dumps([imported, why("cuda"), why("opencl")]))
    """
    imported, cuda, opencl = children.python(script, env={"OCL_ICD_VENDORS": str(tmp_path)})
    assert not imported and "pip install 'cupy" in cuda and "install the card's driver" in opencl
