"""What the machine can do at best, which is what a kernel's speed is a share of."""

from fatsimd import _native
from fatsimd.core.receipt import unknown
from fatsimd.devtools.bench.report import Record

_CACHED_BYTES = 192 << 10  # for each thread: more than a first-level cache, less than a second


def streamed_bytes() -> int:
    """So much more than the last-level cache that little of it is still there on the next pass."""
    caches = _native.info()["cpu"]["caches"].values()
    return min(max(8 * max(cache["value"] or 0 for cache in caches), 256 << 20), 2 << 30)


def measure_limits(threads: int, seconds: float, only: str | None = None) -> list[Record]:
    usable = _native.info()["isa"]["usable"]
    probes = [(name, name, isa, 0) for isa in usable if isa != "scalar" for name in ("float32", "int8")]
    probes += [("cache", "read", usable[-1], threads * _CACHED_BYTES)]
    probes += [("memory", "read", usable[-1], streamed_bytes())]
    return [
        {
            "threads": threads,
            "name": name,
            "isa": isa,
            "unit": "B" if probe == "read" else "MAC",
            "bytes": nbytes,
            "per_second": _native.limit(probe, isa, nbytes, threads, seconds),
        }
        for name, probe, isa, nbytes in probes
        if only in (None, name)
    ]


def raise_limits(report: Record, limits: list[Record]) -> None:
    """A limit is a best case, so a later measurement can only raise it."""
    slowest_first = sorted(report["limits"] + limits, key=lambda limit: limit["per_second"])
    best = {(limit["threads"], limit["name"], limit["isa"]): limit for limit in slowest_first}
    report["limits"] = [best[key] for key in sorted(best)]


def assign_shares(report: Record) -> None:
    """Of the best over all instruction sets: a narrow kernel is held to the machine's limit, not its own."""

    def share(name: str, threads: int, per_second: float) -> Record:
        rates = [
            row["per_second"] for row in report["limits"] if (row["name"], row["threads"]) == (name, threads)
        ]
        if rates:
            return {"share": per_second / max(rates)}
        return unknown("share", "no vector instruction set may run, so no peak was measured")

    for row in report["kernels"]:
        if row["per_second"] and row["kernel"].endswith(".amx"):
            row |= unknown("share", "the peak of AMX is not measured, and that of vectors is no limit to it")
        elif row["per_second"]:
            row |= share(row["limit"], row["threads"], row["per_second"]["median"])
    for row in report["models"]:
        if "generation" in row:
            row["generation"] |= share("memory", row["threads"], row["generation"]["bytes_per_second"])
