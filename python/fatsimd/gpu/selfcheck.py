"""Whether a device's arithmetic gives the CPU's bits. Drivers may ignore the options that ask for it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fatsimd.gpu.device import Device

_RANDOM_CASES = 8192

# What is checked, in C and in NumPy, whose basic operations are IEEE's. No compiler can fold c away.
_OPERATIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "addition": ("a + b", lambda a, b, c: a + b),
    "multiplication": ("a * b", lambda a, b, c: a * b),
    "division": ("a / b", lambda a, b, c: a / b),
    "division by a constant": ("a / (real)3", lambda a, b, c: a / 3),
    "square root": ("SQRT(a)", lambda a, b, c: np.sqrt(a)),
    "floor": ("FLOOR(a)", lambda a, b, c: np.floor(a)),
    "separate rounding of a product and a sum": ("b * c + a", lambda a, b, c: b * c + a),
    "the order of a sum": ("(a + c) - a", lambda a, b, c: (a + c) - a),
    "comparison": ("a < b ? a : b", lambda a, b, c: np.where(a < b, a, b)),
    "the sign of zero": ("a + (real)0", lambda a, b, c: a + 0),
}


def source(float64: bool) -> str:
    real, suffix = ("double", "") if float64 else ("float", "f")
    lines = "".join(f"    out[{row} * n + i] = {c};\n" for row, (c, _) in enumerate(_OPERATIONS.values()))
    return (
        f"typedef {real} real;\n#define SQRT sqrt{suffix}\n#define FLOOR floor{suffix}\n"
        "KERNEL arithmetic(GLOBAL const real *in, GLOBAL real *out, int32_t n) {\n"
        "    int32_t i = (int32_t)ITEM;\n    if (i >= n) return;\n"
        f"    real a = in[i], b = in[n + i], c = in[2 * n + i];\n{lines}}}\n"
    )


def _cases(dtype: type[np.floating[Any]]) -> NDArray[Any]:
    """Every pair of edge values, then random ones: ordinary, and with products around the subnormals."""
    limits = np.finfo(dtype)
    edges = np.array([0, limits.smallest_subnormal, limits.tiny / 2, limits.tiny, 1, 3, limits.max, np.inf])
    edges = np.concatenate([edges, -edges, [np.nan]])
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))
    ordinary = np.random.default_rng(0).uniform(-4, 4, (3, _RANDOM_CASES))
    small = ordinary * [[float(limits.tiny)], [0.25], [float(limits.tiny)]]
    return np.concatenate([[a, b, b[::-1]], ordinary, small], axis=1).astype(dtype)


def _same_bits(got: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
    """For each element. All NaNs count as equal."""
    bits = f"u{got.itemsize}"
    same: NDArray[np.bool_] = (got.view(bits) == expected.view(bits)) | (np.isnan(got) & np.isnan(expected))
    return same


def _run(device: Device, float64: bool) -> list[str]:
    with np.errstate(all="ignore"):
        cases = _cases(np.float64 if float64 else np.float32)
        expected = np.array([operation(*cases) for _, operation in _OPERATIONS.values()])
    count = cases.shape[1]
    kernel, queue = device.compile(source(float64))["arithmetic"], device.queue()
    out, group = device.buffer(expected.nbytes), min(64, device.largest_group(kernel))
    queue.launch(kernel, -(-count // group), group, queue.upload(cases), out, np.int32(count))
    got = queue.download(out, expected.shape, expected.dtype)
    wrong = (~_same_bits(got, expected)).sum(axis=1)
    return [
        f"{name} differs in {n} of {count} cases" for name, n in zip(_OPERATIONS, wrong, strict=True) if n
    ]


def faults(device: Device, *, float64: bool = False, afresh: bool = False) -> list[str]:
    """How the device's float32, or float64, differs from the CPU's. It is run once for each driver."""
    if float64 and not device.traits.float64:
        return ["it has no float64"]
    name = f"selfcheck-{device.key(source(float64))}"
    return [
        str(fault) for fault in device.cached(name, "faults", list, lambda: _run(device, float64), afresh)
    ]
