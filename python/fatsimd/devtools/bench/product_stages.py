"""Workloads for the kernels of an exact product, which no plan reaches."""

from typing import Any

from fatsimd import _native
from fatsimd.devtools.bench.workloads import Target, Workload


class _Executions:
    """Keeps the lines of every execution, since a product reports only its latest."""

    def __init__(self, product: _native.Product) -> None:
        self._product = product
        self._lines: list[dict[str, Any]] = []

    def reset(self, timed: bool) -> None:
        self._lines = []

    def execute(self, rows: int) -> None:
        self._product.execute()
        self._lines += self._product.report()["kernels"]

    def report(self) -> dict[str, Any]:
        return {"kernels": self._lines}


def product_stage(target: Target) -> Workload:
    import numpy as np

    direct = target.op == "ozaki_direct"
    side, k = (16, 64) if target.isa == "scalar" else (96, 512)
    a, b = (np.random.default_rng(0).standard_normal(shape) for shape in ((1, side, k), (1, k, side)))
    out, substrate = np.empty((1, side, side)), "direct" if direct else target.format or "int16"
    product = _native.Product(
        a, b, out, None, target.threads, out_type="float64", substrate=substrate, isa=target.isa
    )
    product.execute()
    facts = product.report()["product"]
    if target.op == "ozaki_products":
        work, limit = facts["narrow_multiply_adds"], "int8"
    else:
        work, limit = out.nbytes if target.op == "ozaki_rebuild" else a.nbytes + b.nbytes, "cache"
    return Workload("auxiliary", [_Executions(product)], 1, work, limit, f"{side} x {k} x {side}")
