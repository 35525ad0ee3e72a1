"""Decides, from fresh or cached results, which untimed kernels are wrong and which are too slow.

A result is a list of numbers under a name, kept in the process and in the cache's `first-use/MACHINE.json`.
If two processes write at once, one may lose its results; those checks are then repeated.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from fatsimd import _native
from fatsimd._errors import UnsupportedError
from fatsimd.core.caches import read_record, write_record
from fatsimd.core.events import emit
from fatsimd.tuning import store
from fatsimd.tuning.settings import SHAPES, Shape

_SCHEMA = 1
_TOO_SLOW = 1.15  # times the time of a rival, which is a narrower kernel
_TIMED_OPERATIONS = ("matmul.", "attention.")  # the others take too little of a model's time to matter
# A test takes milliseconds, and the load on the core's other hardware thread can favour one kernel for all
# that time, which no interval covers. So the finding that a kernel is too slow expires, and the kernel is
# tested again. Each time that it is confirmed, the finding lasts longer.
_FIRST_LIFETIME, _LIFETIME_GROWTH, _MAX_LIFETIME = 60.0, 8, 7 * 86_400.0  # seconds

Row = dict[str, Any]  # of the receipt
# What this process has found, so that a cache that cannot be written does not cost a check at every load.
_results: dict[str, list[float]] = {}
_wrong: set[str] = set()


def check_kernels(
    operations: set[str], timed_isas: Collection[str]
) -> tuple[dict[Shape, dict[str, str]], list[Row]]:
    """Returns the instruction sets that replace slow defaults, by shape and operation, and a row for each
    kernel that was checked."""
    info = _native.info()
    key = store.make_key((), 0, 0, info)
    banned, file = store.switch_off_wrong(key, info), f"first-use/{key.machine}.json"
    _load_results(file, key.machine)
    needed = {*operations, *map(_native.helper_kernel, operations)}
    rows: dict[str, Row] = {}
    correct: defaultdict[str, list[str]] = defaultdict(list)  # each operation's sets, widest first
    # Every variant is verified, not only the default: any may be a rival, or run when a wider one is off.
    for kernel in reversed(info["kernels"]):
        name, isa = kernel["name"], kernel["isa"]
        if (operation := name.rpartition(".")[0]) not in needed or isa in _native.constants().by_request:
            continue
        if name in banned or (name in _wrong and not kernel["usable"]):
            rows[name] = _row(name, "wrong_result", cached=True)
        elif kernel["usable"] and isa in timed_isas:
            correct[operation].append(isa)
        elif kernel["usable"] and (row := _verify(name, key)):
            rows[name] = row
            if row["verdict"] == "verified":
                correct[operation].append(isa)

    narrower: defaultdict[Shape, dict[str, str]] = defaultdict(dict)
    to_time = [operation for operation in correct if operation.startswith(_TIMED_OPERATIONS)]
    for operation, shape in itertools.product(to_time, SHAPES):
        isa, *rivals = correct[operation]
        # Not only the next narrower one: two untimed kernels can be level, and both lose to a timed one.
        for rival in rivals:
            if isa in timed_isas:
                break
            kernel = f"{operation}.{isa}"
            if isa == info["isa"]["requested"]:
                rows[kernel]["verdict"] = "requested"
                break
            if rival == "scalar" and shape in rows[kernel]["ratios"]:  # it is level with a vector kernel
                break
            if _is_too_slow(rows[kernel], rival, shape):
                isa = narrower[shape][operation] = rival
                message = f"{kernel} is slower than {rival}"
                emit("fallback", message, kernel=kernel, shape=shape, reason="slower")
            if rival in timed_isas:
                break
    if any(not row["cached"] for row in rows.values()):
        _load_results(file, key.machine)  # another process may have added some meanwhile
        # A copy, because another thread may add a result while this one writes.
        write_record(file, _SCHEMA, {"machine": key.machine, "findings": _results.copy()})
    return dict(narrower), [rows[name] for name in sorted(rows)]


def _load_results(file: str, machine: str) -> None:
    """Takes only finite numbers, since they go into receipts, which must stay valid JSON."""
    record = read_record(file, _SCHEMA) or {}
    if record.get("machine") == machine and isinstance(findings := record.get("findings"), dict):
        for name, numbers in findings.items():
            if isinstance(numbers, list) and all(type(x) is float and 0 <= x < 1e300 for x in numbers):
                _results.setdefault(name, numbers)


def _row(kernel: str, verdict: str, *, cached: bool) -> Row:
    row: Row = {"kernel": kernel, "verdict": verdict, "cached": cached}
    return row | {"rival": None, "ratios": {}, "gives_way": []}


def _verify(kernel: str, key: store.Key) -> Row | None:
    if _results.get(kernel) == []:
        return _row(kernel, "verified", cached=True)
    try:
        is_correct = store.verifies(kernel)
    except UnsupportedError:  # another thread has just switched it off
        return None
    if is_correct:
        _results[kernel] = []
    else:
        _wrong.add(kernel)
        store.ban(key, kernel)
    return _row(kernel, "verified" if is_correct else "wrong_result", cached=False)


def _is_too_slow(row: Row, rival: str, shape: Shape) -> bool:
    """Times the row's kernel against a rival, unless that result is cached, and writes it into the row."""
    operation, _, isa = row["kernel"].rpartition(".")
    name, now = f"{operation}.{isa}/{rival} {shape}", time.time()
    ratio = _results.get(name, [])  # the estimate, and the low and high ends of its interval
    found_at, lifetime, *_ = [*_results.get(f"{name} lifetime", []), 0.0, 0.0]  # zeros if none is stored
    has_expired = abs(now - found_at) >= lifetime  # also if the clock has been set back
    if len(ratio) != 3 or (ratio[1] > _TOO_SLOW and has_expired):
        from fatsimd.tuning.first_use.microbenchmarks import slowdown

        found = slowdown(operation, isa, rival, shape, _TOO_SLOW)
        ratio = _results[name] = [round(number, 4) for number in (found.estimate, found.low, found.high)]
        if ratio[1] > _TOO_SLOW:
            lifetime = min(_LIFETIME_GROWTH * lifetime, _MAX_LIFETIME) or _FIRST_LIFETIME
            _results[f"{name} lifetime"] = [now, lifetime]
        row["cached"] = False
    found_ratio, is_slow = dict(zip(("estimate", "low", "high"), ratio, strict=True)), ratio[1] > _TOO_SLOW
    if shape not in row["ratios"]:  # its first rival is the next narrower kernel
        row["rival"], row["ratios"][shape] = f"{operation}.{rival}", found_ratio
    elif is_slow:  # a later rival is only named if it wins
        row["ratios"][shape] = found_ratio | {"rival": f"{operation}.{rival}"}
    if is_slow:
        row["gives_way"].append(shape)
    row["verdict"] = "slower" if row["gives_way"] else "kept"
    return is_slow
