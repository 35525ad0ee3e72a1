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
    "division by a constant": ("a / 3.0f", lambda a, b, c: a / 3),
    "square root": ("sqrtf(a)", lambda a, b, c: np.sqrt(a)),
    "floor": ("floorf(a)", lambda a, b, c: np.floor(a)),
    "separate rounding of a product and a sum": ("b * c + a", lambda a, b, c: b * c + a),
    "the order of a sum": ("(a + c) - a", lambda a, b, c: (a + c) - a),
    "comparison": ("a < b ? a : b", lambda a, b, c: np.where(a < b, a, b)),
    "the sign of zero": ("a + 0.0f", lambda a, b, c: a + 0),
}


def source() -> str:
    lines = "".join(f"    out[{row} * n + i] = {c};\n" for row, (c, _) in enumerate(_OPERATIONS.values()))
    return (
        "KERNEL arithmetic(GLOBAL const float *in, GLOBAL float *out, int32_t n) {\n"
        "    int32_t i = (int32_t)ITEM;\n    if (i >= n) return;\n"
        f"    float a = in[i], b = in[n + i], c = in[2 * n + i];\n{lines}}}\n"
    )


def _cases() -> NDArray[Any]:
    """Every pair of edge values, then random ones: ordinary, and with products around the subnormals."""
    limits = np.finfo(np.float32)
    edges = np.array([0, limits.smallest_subnormal, limits.tiny / 2, limits.tiny, 1, 3, limits.max, np.inf])
    edges = np.concatenate([edges, -edges, [np.nan]])
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))
    ordinary = np.random.default_rng(0).uniform(-4, 4, (3, _RANDOM_CASES))
    small = ordinary * [[float(limits.tiny)], [0.25], [float(limits.tiny)]]
    return np.concatenate([[a, b, b[::-1]], ordinary, small], axis=1).astype(np.float32)


def _run(device: Device) -> list[str]:
    with np.errstate(all="ignore"):
        cases = _cases()
        expected = np.array([operation(*cases) for _, operation in _OPERATIONS.values()])
    count = cases.shape[1]
    kernel, queue = device.compile(source())["arithmetic"], device.queue()
    out, group = device.buffer(expected.nbytes), min(64, device.largest_group(kernel))
    queue.launch(kernel, -(-count // group), group, queue.upload(cases), out, np.int32(count))
    got = queue.download(out, expected.shape, expected.dtype)
    same = (got.view(np.uint32) == expected.view(np.uint32)) | (np.isnan(got) & np.isnan(expected))
    wrong = (~same).sum(axis=1)
    return [
        f"{name} differs in {n} of {count} cases" for name, n in zip(_OPERATIONS, wrong, strict=True) if n
    ]


def faults(device: Device, *, afresh: bool = False) -> list[str]:
    """How the device's float32 differs from the CPU's. The check runs once for each driver."""
    found = device.cached(f"selfcheck-{device.key(source())}", "faults", list, lambda: _run(device), afresh)
    return [str(fault) for fault in found]
