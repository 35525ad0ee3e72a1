"""exact.matmul on devices, against Fraction and the CPU. The kernels run as OpenCL on PoCL, which is slow to
compile them, and as CUDA on the host, with stand-ins for CuPy and cuBLAS."""

import itertools
import math
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

import fatsimd
import gpus
import host_cublas
import host_cupy as cupy
from fatsimd import exact
from fatsimd.devtools.gpu import exact as suite
from fatsimd.exact.gpu import blocks, kernels, moduli, pipeline, substrates
from fatsimd.gpu.errors import CompileError, DeviceLostError, DeviceMemoryError, NoDeviceError
from rationals import STYLES, assert_same, complex_dot, draw, rounded_dot

INF, NAN, MOST, LEAST = math.inf, math.nan, sys.float_info.max, 5e-324
slow = pytest.mark.slow
on_pocl = pytest.param("opencl", marks=slow)


@pytest.fixture(params=["cuda", on_pocl])
def api(request):
    return request.getfixturevalue(request.param).api


@pytest.fixture
def opencl():
    return gpus.devices("opencl")[0]


@pytest.fixture
def cuda(monkeypatch):
    device = gpus.devices("cuda")[0]
    use_lt(monkeypatch, np.float32)
    monkeypatch.setattr(substrates, "_cost", lambda launcher, substrate: {"int8": 1.0, "fp8": 2.5}[substrate])
    return device


@pytest.fixture
def fresh_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FATSIMD_CACHE", str(tmp_path))


@pytest.fixture
def fallbacks(monkeypatch):
    seen = []
    for module in ("product", "substrates"):
        monkeypatch.setattr(
            f"fatsimd.exact.gpu.{module}.emit", lambda kind, text, reason: seen.append(reason)
        )
    return seen


def use_lt(monkeypatch, through):
    library = host_cublas.Lt(cupy.STREAMS, through)
    monkeypatch.setattr("fatsimd._native.cublaslt._library", lambda major: library)
    return library


def run(a, b, **options):
    with exact.receipt() as receipt:
        result = exact.matmul(a, b, **options)
    return result, receipt["details"][0]


def as_the_cpu(a, b, api, substrate="int8", accuracy="exact"):
    found, facts = run(a, b, backend=api, substrate=substrate, accuracy=accuracy)
    expected = exact.matmul(a, b, accuracy=accuracy)
    assert (facts["backend"], facts["substrate"], type(found)) == (api, substrate, type(expected))
    assert_same(found, expected)
    assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()
    return found, facts


def by_fractions(a, b, dtype=np.float64):
    return np.array([[rounded_dot([0, *row], [0, *column], dtype) for column in b.T] for row in a])


def normal(*shapes):
    return [np.random.default_rng(seed).standard_normal(shape) for seed, shape in enumerate(shapes)]


def test_ties_subnormals_overflow_and_special_values(api):
    rows = [
        [1e16, 1, -1e16],
        [1e300, 1e-300, -1e300],
        [1, 2**-53, 0],
        [1 + 2**-52, 2**-53, 0],
        [1, 2**-53, LEAST],
    ]
    rows += [
        [LEAST, 0, 0],
        [-3 * LEAST, 0, 0],
        [2**-1022, -LEAST, 0],
        [MOST, 2.0**970, 0],
        [MOST, 2.0**970, -1],
    ]
    rows += [[INF, 1, 0], [INF, -INF, 0], [1, NAN, 1], [-0.0, 0, 0], [1, -1, 0], [MOST, -MOST, 1]]
    a = np.array(rows)
    b = np.array([[1, 1, 1], [0.5, 0.5, 0.5], [0, 1, 1], [MOST, MOST, 1], [-LEAST, 1, LEAST], [-INF, 0, 0]]).T
    assert_same(as_the_cpu(a, b, api)[0], by_fractions(a, b))
    assert_same(as_the_cpu(b.T, a.T, api, "fp8")[0], by_fractions(a, b).T)
    for accuracy in ("fp64", "double-double"):
        as_the_cpu(a, b, api, accuracy=accuracy)


@slow
@pytest.mark.parametrize("accuracy", ["exact", "fp64", "double-double"])
def test_every_pair_of_styles(opencl, accuracy):
    random = np.random.default_rng(len(accuracy))
    for number, (left, right) in enumerate(itertools.product(STYLES, STYLES)):
        k = random.choice([1, 2, 9, 40, 130])
        a, b = draw(random, left, (5, k)), draw(random, right, (k, 4))
        found, _ = as_the_cpu(a, b, "opencl", "int8" if number % 3 else "fp8", accuracy)
        if accuracy == "exact":
            assert_same(found[:2, :2], by_fractions(a[:2], b[:, :2]))


@pytest.mark.parametrize("spread", [4, 12])
def test_fp64_keeps_and_redoes_the_very_elements_that_the_cpu_does(api, spread):
    """The largest term decides the unit at the small spread, and the typical one at the other."""
    random, (a, b) = np.random.default_rng(0), normal((16, 100), (100, 16))
    a, b = (np.ldexp(x, -random.integers(0, spread, x.shape)) for x in (a, b))
    found, facts = as_the_cpu(a, b, api, accuracy="fp64")
    assert 0 < facts["redone"] == run(a, b, accuracy="fp64", substrate="int8")[1]["redone"]
    assert (found != exact.matmul(a, b)).any()


def test_the_last_bit_of_the_widest_sum_breaks_a_tie(api):
    x, y = [1, 2**-53, 2**-87], [1, 1, 2**-87]
    found, facts = as_the_cpu(x, y, api, accuracy="double-double")
    assert (found, facts["redone"]) == ((1 + 2**-52, -(2**-53)), 0)


def test_spread_exponents_are_redone_on_the_device(api):
    (a, b), d = normal((3, 41), (41, 4)), np.ldexp(1.0, np.arange(-400, 401, 20))
    found, facts = as_the_cpu(a * d, b / d[:, None], api)
    assert_same(found, by_fractions(a, b))
    assert facts["redone"] == 12 and as_the_cpu(a, b, api)[1]["redone"] == 0


def test_float32_is_rounded_once(api):
    a = np.float32(
        [[1, 2**-24, 2**-80], [1e-45, 1e-45, 1e-45], [3e38, 3e38, 0], [1e30, 1e-30, -1e30], [NAN, 0, 0]]
    )
    b = np.float32([[1, 0.5], [1, 0.5], [1, 0.5]])
    assert_same(as_the_cpu(a, b, api, accuracy="fp64")[0], by_fractions(a, b, np.float32))
    as_the_cpu(a, b, api, accuracy="double-double")


def test_complex_and_mixed_types(api):
    a, b, c, d = normal((3, 9), (9, 2), (3, 9), (9, 2))
    x, y = a + 1j * c * 2.0 ** np.arange(-80, 100, 20), b + 1j * d
    assert_same(as_the_cpu(x, y, api)[0], [[complex_dot(row, column) for column in y.T] for row in x])
    beyond_53_bits = np.full((9, 2), [2**63 + 2**10 + 1, 2**53 + 1], np.uint64)
    for left, right in ((x, b), (a, y), (x.astype("F"), b.astype("f")), (a, beyond_53_bits), (a > 0, y)):
        as_the_cpu(left, right.astype(right.dtype.newbyteorder()), api, accuracy="fp64")


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_integers_are_exact(api, dtype):
    limits = np.iinfo(dtype)
    a = np.array([[limits.min, limits.min + 1], [limits.max, limits.max - 3]], dtype)
    b = np.array([[2**40], [-(2**40)]])
    assert as_the_cpu(a, b, api)[0].tolist() == [[-(2**40)], [3 * 2**40]]


def test_batches_broadcasts_and_vectors(api):
    a, b = normal((2, 1, 3, 5), (3, 5, 2))
    for left, right in ((a, b), (a, b[0]), (a[0, 0, 0], b), (a, b[0, :, 0]), (a[0, 0, 0], b[0, :, 0])):
        as_the_cpu(left, right, api)
    as_the_cpu(np.broadcast_to(a[0], (3, 3, 5)), np.asfortranarray(b), api)


@pytest.mark.parametrize(("substrate", "limit"), [("int8", 60_000), pytest.param("fp8", 150_000, marks=slow)])
def test_blocks_keep_to_the_workspace(api, monkeypatch, substrate, limit):
    monkeypatch.setattr(pipeline, "MOST_WORKSPACE", limit)
    a, b = (x.astype(np.float32) for x in normal((2, 17, 20), (2, 20, 18)))
    a[1, 16, 0] = INF
    facts = as_the_cpu(a, b, api, substrate)[1]
    assert facts["workspace_bytes"] <= limit and facts["blocks"] >= 4 and facts["redone"] >= 18


@pytest.mark.parametrize("substrate", ["int8", "fp8"])
def test_chunks_are_added_up(cuda, monkeypatch, substrate):
    monkeypatch.setattr(blocks, "LONGEST_CHUNK", 128)
    a, b = (np.rint(x * 300) for x in normal((2, 300), (300, 2)))
    assert as_the_cpu(a, b, "cuda", substrate)[1]["calls"]["fold"] == 2


@slow
@pytest.mark.parametrize(("substrate", "value"), [("int8", 128), ("fp8", 543)])
def test_a_long_sum_of_the_largest_residues_does_not_overflow(opencl, substrate, value):
    x = np.full(2**17 + 1, value)
    assert as_the_cpu(x, x, "opencl", substrate)[0] == len(x) * value**2


@pytest.mark.parametrize("substrate", ["int8", "fp8"])
def test_the_widest_sums_have_moduli_that_fit_the_limbs(substrate):
    product = math.prod(moduli.needed(substrate, bound := kernels.MOST_TERMS * 2.0**176))
    assert 2 * bound < product < 2 ** (32 * kernels.LIMBS - 2)


def test_the_target_takes_two_blocks_and_no_shape_breaks_the_limit():
    assert blocks.choose_block(16, 1, 8192, 8192, 8192, 4 << 30) == blocks.Block(16, 1, 4096, 8192, 8192)
    for shape in itertools.product([1, 10**6], *[[1, 1000, 4 * 10**6]] * 3):
        block = blocks.choose_block(69, *shape, 32 << 20)
        assert sum(block.buffers) <= 32 << 20 and block.planes * block.matrices < 2**16


# ---- CuPy ----


def test_cupy_arrays_are_read_where_they_lie_on_the_callers_device_and_stream(cuda):
    a, b = normal((2, 7, 12), (5, 6))
    with cupy.Device(1), cupy.Stream():
        left, right = cupy.asarray(a)[::-1, 1::2, ::-2], cupy.asarray(b).transpose()  # not yet copied
        with cupy.Device(0):
            (high, low), facts = run(left, right, accuracy="double-double")
    assert (high.device.id, facts["backend"], facts["device"][:6]) == (1, "cuda", "cuda:1")
    assert_same([high.get(), low.get()], exact.matmul(a[::-1, 1::2, ::-2], b.T, accuracy="double-double"))
    assert cupy.cuda.cublas.getPointerMode(host_cublas.HANDLE) == 1


def test_one_cupy_operand_or_another_back_end_still_gives_cupy(cuda):
    with cupy.Device(0):
        x = cupy.asarray([1e16, 1, -1e16])
    for options in ({}, {"backend": "cpu"}, {"substrate": "direct"}):
        assert_same(exact.matmul(x, [1, 1, 1], **options).get(), 1.0)


def test_bad_arguments_are_named(cuda):
    with cupy.Device(0):
        x, half = cupy.asarray(np.ones((2, 3))), cupy.asarray(np.ones(3, np.float16))
    with cupy.Device(1):
        elsewhere = cupy.asarray(np.ones(3))
    for b, options, words in (
        (x, {}, "3 columns but b has 2 rows"),
        (half, {}, "b is of type float16"),
        (elsewhere, {}, "a is on cuda:0 and b on cuda:1"),
        (x.transpose(), {"backend": "metal"}, "backend is 'metal'"),
    ):
        with pytest.raises(fatsimd.Error, match=words):
            exact.matmul(x, b, **options)


@pytest.mark.parametrize(
    ("a", "b", "expected", "words"),
    [
        ([[2**62]], [[4]], [[2**64]], "does not fit int64"),
        ([[2**70]], [[1]], [[2**70]], "Python integers"),
        (np.ones((1, 0)), np.ones((0, 1)), [[0]], "empty"),
        (*[np.broadcast_to(np.int8(1), 2**22 + 1)] * 2, 2**22 + 1, "4,194,305 terms"),
    ],
)
def test_what_is_not_covered_runs_on_the_cpu(cuda, fallbacks, a, b, expected, words):
    found, facts = run(a, b, backend="cuda")
    assert found.tolist() == expected and fallbacks == ["not_covered"]
    assert (facts["backend"], facts["reason"]) == ("cpu", "not_covered") and words in facts["note"]


FAILURES = {
    NoDeviceError: lambda patch, device: patch.setenv("FATSIMD_GPU", "off"),
    CompileError: lambda patch, device: patch.setattr(kernels, "source", lambda api: "KERNEL broken("),
    DeviceMemoryError: lambda patch, device: patch.setattr(cupy, "MEMORY", 4000),
    DeviceLostError: lambda patch, device: patch.setattr(
        device.compile(kernels.source("cuda"))["rebuild"], "_launch", lambda *args: 1
    ),
}


@pytest.mark.parametrize("error", FAILURES)
def test_a_failure_gives_the_whole_result_unless_the_back_end_was_named(cuda, monkeypatch, fallbacks, error):
    a, b = normal((3, 4), (4, 2))
    with cupy.Device(0):
        left, right = cupy.asarray(a), cupy.asarray(b)
    FAILURES[error](monkeypatch, cuda)
    found, facts = run(left, right, substrate="int8")
    assert_same(found.get(), by_fractions(a, b))
    assert (facts["backend"], facts["reason"], fallbacks) == ("cpu", error.reason, [error.reason])
    with pytest.raises(error):
        exact.matmul(left, right, backend="cuda", substrate="int8")


@pytest.mark.parametrize(
    ("substrate", "status", "reason"),
    [
        ("int8", 3, "out_of_memory"),
        ("int8", 15, "not_supported"),
        ("int8", 13, "device_lost"),
        ("fp8", 3, "out_of_memory"),
        ("fp8", 15, "not_supported"),
    ],
)
def test_the_statuses_of_cublas(cuda, monkeypatch, substrate, status, reason):
    def refuse(*_):
        raise host_cublas.CUBLASError(status)

    a, b = normal((3, 4), (4, 2))
    as_the_cpu(a, b, "cuda", substrate)
    monkeypatch.setattr(cupy.cuda.cublas, "gemmStridedBatchedEx", refuse)
    monkeypatch.setattr(host_cublas.Lt, "cublasLtMatmul", lambda *_: status)
    with cupy.Device(0):
        found, facts = run(cupy.asarray(a), cupy.asarray(b), substrate=substrate)
    assert_same(found.get(), by_fractions(a, b))
    assert (facts["backend"], facts["reason"]) == ("cpu", reason)


def test_a_result_that_the_device_cannot_take_back_stays_in_numpy(cuda, monkeypatch, fallbacks):
    with cupy.Device(0):
        x = cupy.asarray(np.ones((2, 2)))
    monkeypatch.setattr(cupy, "MEMORY", 8)
    assert exact.matmul(x, x).tolist() == [[2, 2], [2, 2]] and fallbacks == ["out_of_memory"] * 2


def test_a_smaller_workspace_is_tried_when_memory_is_short(cuda, monkeypatch):
    a, b = normal((32, 4), (4, 3))
    assert as_the_cpu(a, b, "cuda")[1]["blocks"] == 1
    monkeypatch.setattr(pipeline, "_LEAST_WORKSPACE", 1)
    monkeypatch.setattr(cupy, "MEMORY", 40_000)
    assert as_the_cpu(a, b, "cuda")[1]["blocks"] == 2


# ---- Substrates ----


def in_22_bits(sums):
    return (np.float32(sums).view(np.uint32) & ~np.uint32(3)).view(np.float32)


@pytest.mark.parametrize("flaw", ["not exact", "no fp8 unit", "gave the status 15"])
def test_fp8_gives_way_to_int8_with_a_reason(cuda, fresh_cache, monkeypatch, fallbacks, flaw):
    library = use_lt(monkeypatch, in_22_bits)
    if "unit" in flaw:
        monkeypatch.setattr(cuda, "traits", replace(cuda.traits, capability=80))
    elif "status" in flaw:
        library.cublasLtMatmul = lambda *args: 15
    found, facts = run([1e16, 1, -1e16], np.ones(3), backend="cuda", substrate="fp8")
    assert (found, facts["substrate"], fallbacks, library.live) == (1, "int8", ["no_fp8"], {})
    assert flaw in facts["note"]


@pytest.mark.parametrize(("cost", "chosen"), [(0.5, "fp8"), (1.5, "int8")])
def test_the_faster_substrate_is_the_default_and_is_timed_once(cuda, fresh_cache, monkeypatch, cost, chosen):
    costs = {"int8": 1.0, "fp8": cost}
    monkeypatch.setattr(substrates, "_cost", lambda launcher, substrate: costs.pop(substrate))
    assert [run([3.0], [2.0], backend="cuda")[1]["substrate"] for _ in range(2)] == [chosen] * 2


def test_wrong_int8_sums_are_never_used(cuda, fresh_cache, monkeypatch):
    monkeypatch.setattr(host_cublas, "_multiply", lambda a, b, c, *scalars: c.fill(0))
    with pytest.raises(NoDeviceError, match=r"int8 cannot be used .* not exact"):
        exact.matmul([3.0], [2.0], backend="cuda", substrate="int8")


def test_without_cublas_the_cpu_takes_over(cuda, monkeypatch):
    monkeypatch.delattr(cupy.cuda, "cublas")
    with cupy.Device(0):
        found, facts = run(cupy.asarray([3.0]), [2.0])
    assert (found.get(), facts["reason"]) == (6, "no_device") and "cannot start cuBLAS" in facts["note"]


# ---- The command, and NVIDIA's compiler ----


@slow
def test_the_suite_passes_and_can_fail(opencl, monkeypatch):
    results = [*suite.verify([opencl], "small"), *suite.bench([opencl], "small")]
    assert [each.fault for each in results if isinstance(each, suite.Check)] == [None] * 6
    monkeypatch.setattr(
        moduli, "needed", lambda substrate, bound: (511, 509) if substrate == "fp8" else (256, 255)
    )
    assert all("differ" in each.fault for each in suite.verify([opencl], "small"))


@slow
def test_the_benchmark_runs_against_cublas(fresh_cache, monkeypatch):
    device = gpus.devices("cuda")[0]
    use_lt(monkeypatch, np.float32)
    monkeypatch.setitem(suite._TIMED, "small", 16)
    results = list(suite.bench([device], "small"))
    assert [each.target for each in results[::2]] == [0.7, None, None, None]
    assert [each.fault for each in results[1::2]] == [None] * 4


@slow
def test_nvrtc_needs_no_local_memory_and_no_long_division():
    text = gpus.ptx(kernels.source("cuda"))
    assert re.findall(r"\.entry (\w+)", text) == ["scan", "decompose", "fold", "rebuild", "redo"]
    assert not re.findall(r"\.local|(?:div|rem)\.[suf]64", text) and not gpus.inexact_instructions(text)
