"""Every kernel against its scalar reference, through the installed library."""

import hashlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from fatsimd import _native
from fatsimd._errors import MismatchError, UnsupportedError
from fatsimd.core.checks import whole

CASES = 16


def verify(
    seed: int = 0, cases: int = CASES, progress: Callable[[int, int], None] | None = None
) -> dict[str, Any]:
    seed, cases = whole("seed", seed, 0, 2**64 - 1), whole("cases", cases, 1)
    info = _native.info()
    results = []
    for kernel in info["kernels"]:
        result = {
            "name": kernel["name"],
            "operation": kernel["name"].rpartition(".")[0],
            "isa": kernel["isa"],
        }
        result |= {"status": "skipped", "reason": kernel["reason"], "digest": None}
        if kernel["usable"]:
            try:
                result |= {
                    "status": "passed",
                    "digest": f"{_native.verify(kernel['name'], seed, cases):016x}",
                }
            except MismatchError as error:
                result |= {"status": "failed", "reason": str(error)}
            except UnsupportedError:  # the OS is only asked for AMX when a kernel is about to use it
                result["reason"] = "os_lacks_support"
        results.append(result)
        if progress:
            progress(len(results), len(info["kernels"]))
    counts = Counter(result["status"] for result in results)
    digests = sorted(
        {f"{result['operation']} {result['digest']}\n" for result in results if result["digest"]}
    )
    return {
        "schema": 1,
        "ok": not counts["failed"],
        "numerics": info["build"]["numerics"],
        "isa": info["isa"]["resolved"],
        "seed": seed,
        "cases": cases,
        "digest": hashlib.sha256("".join(digests).encode()).hexdigest()[:16],
        **{status: counts[status] for status in ("passed", "failed", "skipped")},
        "kernels": results,
    }
