"""Exact matrix products on devices, against the CPU's bits and against DGEMM's speed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fatsimd import exact
from fatsimd.devtools.gpu.results import Check, Figure, Size, speedup
from fatsimd.exact.base.operands import Array
from fatsimd.exact.gpu import product
from fatsimd.exact.gpu.kernels import LONGEST_CHUNK
from fatsimd.exact.gpu.launcher import on_cuda
from fatsimd.gpu.device import Device

DGEMM_TARGET = 0.7

_VERIFIED = {"small": (9, 40, 17), "full": (530, 1100, 270)}  # m, k and n
_TIMED = {"small": 32, "full": 8192}
_MOST_WITH_OPENCL = 2048  # its products are a plain kernel
_SAMPLED_ROWS = 16  # of a timed product, that the CPU repeats


def _cases(size: Size) -> Iterator[tuple[str, Array, Array, str]]:
    random, (m, k, n) = np.random.default_rng(0), _VERIFIED[size]
    a, b = random.standard_normal((m, k)), random.standard_normal((k, n))
    spread = np.ldexp(1.0, random.integers(-400, 400, k))
    ties = np.ldexp(np.sign(a), random.choice([0, -1, -53, -54, -110], a.shape))
    special = a * 1e-160
    special[0, 0], special[1, 1], special[2] = np.nan, np.inf, 1e300
    long = random.uniform(0.5, 1, (2, LONGEST_CHUNK + 1 if size == "small" else 2**17 + 1))
    yield from ((each, a, b, each) for each in ("exact", "fp64", "double-double"))
    yield "spread exponents", a * spread, b / spread[:, None], "fp64"
    yield "ties", ties, np.sign(b), "exact"
    yield "subnormals, NaN and infinity", special, b * 1e-160, "exact"
    yield "float32", a.astype(np.float32), b.astype(np.float32), "exact"
    yield "complex", a + 1j * a[::-1], b - 1j * b[::-1], "fp64"
    yield "integers", (a * 2**30).astype(np.int64), (b * 2**12).astype(np.int32), "exact"
    yield "a batch", np.stack([a, -a[::-1]]), np.stack([b, b**2]), "exact"
    yield "a long sum", long, long.T, "fp64"


def _difference(got: Any, expected: Any) -> str | None:
    got, expected = np.asarray(got), np.asarray(expected)
    wrong = (got.view(np.uint8) != expected.view(np.uint8)).reshape(got.size, -1).any(axis=1)
    return f"{wrong.sum():,} of {got.size:,} elements differ from the CPU's" if wrong.any() else None


def _substrates(device: Device) -> dict[str, str]:
    """For each that is asked for, what to call it. fp8 may give way to int8, which is no fault."""
    with exact.receipt() as receipt:
        product.on_device(device, np.ones(1), np.ones(1), "exact", "fp8")
    facts = receipt["details"][0]
    return {"int8": "int8", "fp8": "fp8" if facts["substrate"] == "fp8" else f"int8 ({facts['note']})"}


def verify(devices: list[Device], size: Size) -> Iterator[Check]:
    cases: list[tuple[str, Array, Array, Any]] = list(_cases(size))
    expected = [exact.matmul(a, b, accuracy=accuracy) for _, a, b, accuracy in cases]
    for device in (each for each in devices if each.traits.float64):
        for substrate, label in _substrates(device).items():
            faults = [
                f"{name}: {fault}"
                for (name, a, b, accuracy), baseline in zip(cases, expected, strict=True)
                if (fault := _difference(product.on_device(device, a, b, accuracy, substrate), baseline))
            ]
            yield Check(f"exact: {len(cases)} products on {label}", device.label, "; ".join(faults) or None)


def _comparisons(
    device: Device, size: Size, place: Callable[[Array], Any], fetch: Callable[[Any], Array], against: str
) -> Iterator[Check | Figure]:
    n = _TIMED[size] if device.api == "cuda" else min(_TIMED[size], _MOST_WITH_OPENCL)
    labels = _substrates(device)
    a, b = np.random.default_rng(0).standard_normal((2, n, n))
    left, right, rows = place(a), place(b), slice(None, None, n // _SAMPLED_ROWS)
    runs: list[tuple[Any, Any]] = [("fp64", None), ("exact", None), ("fp64", "int8"), ("fp64", "fp8")]

    def dgemm() -> None:
        fetch((left @ right)[:1, :1])  # which waits for it

    dgemm()
    for accuracy, substrate in runs:
        name = f"exact: {accuracy}, n = {n:,}" + (f", on {labels[substrate]}" if substrate else "")
        candidate = functools.partial(product.on_device, device, left, right, accuracy, substrate)
        target = DGEMM_TARGET if (device.api, accuracy, substrate) == ("cuda", "fp64", None) else None
        yield Figure(name, device.label, against, speedup(candidate, dgemm, size), target)
        expected = exact.matmul(a[rows], b, accuracy=accuracy)
        yield Check(name, device.label, _difference(fetch(candidate()[rows]), expected))


def bench(devices: list[Device], size: Size) -> Iterator[Check | Figure]:
    """With CUDA the arrays stay on the device. With OpenCL the time includes their transfers."""
    device = devices[0]
    if device.api == "cuda":
        with on_cuda(device.index) as cupy:
            yield from _comparisons(device, size, cupy.asarray, lambda x: x.get(), "cuBLAS DGEMM")
    elif device.traits.float64:
        yield from _comparisons(device, size, np.asarray, np.ascontiguousarray, "NumPy's DGEMM on the CPU")
