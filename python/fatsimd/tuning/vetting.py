"""Decides, from fresh or cached evidence, which untimed kernels are wrong and which give way."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from fatsimd import _native
from fatsimd._errors import MismatchError, UnsupportedError
from fatsimd.core.events import emit
from fatsimd.core.machine import formats
from fatsimd.tuning import store
from fatsimd.tuning.evidence import Evidence
from fatsimd.tuning.settings import BY_REQUEST, SHAPES, Shape

TOO_SLOW = 1.15  # times the rival's time
_CASES = 4
_RACED = ("matmul.", "attention.")  # the rest takes too little of a model's time to be worth a race
# What the library runs on behalf of an operation.
_HELPERS = {"attention": "join", "rope_pairs": "angles", "rope_halves": "angles"}
_QUANTIZERS = {32: "quantize.a32", 256: "quantize.a256"}  # by the weights' block

Row = dict[str, Any]  # of the receipt
_wrong: set[str] = set()  # found in this process, which the cache may not have been able to record


def vet(operations: set[str], timed: Collection[str]) -> tuple[dict[Shape, dict[str, str]], list[Row]]:
    """For each shape the sets that replace slow defaults, and a row for each kernel that was checked."""
    info = _native.info()
    key = store.make_key((), 0, 0, info)
    evidence, banned = Evidence(key.machine), store.switch_off_wrong(key, info)
    wanted = operations.union(*map(_helpers, operations))
    rows: dict[str, Row] = {}
    sound: defaultdict[str, list[str]] = defaultdict(list)  # each operation's sets, widest first
    for kernel in reversed(info["kernels"]):
        name, isa = kernel["name"], kernel["isa"]
        if (operation := name.rpartition(".")[0]) not in wanted or isa in BY_REQUEST:
            continue
        if name in banned or (name in _wrong and not kernel["usable"]):
            rows[name] = _row(name, "wrong_result", cached=True)
        elif kernel["usable"] and isa in timed:
            sound[operation].append(isa)
        # Not only the default: any of them may be a rival, or run when a wider one is switched off.
        elif kernel["usable"] and (row := _verify(name, key, evidence)):
            rows[name] = row
            if row["verdict"] == "verified":
                sound[operation].append(isa)

    narrower: defaultdict[Shape, dict[str, str]] = defaultdict(dict)
    for operation, shape in itertools.product([name for name in sound if name.startswith(_RACED)], SHAPES):
        for isa, rival in itertools.pairwise(sound[operation]):
            if isa in timed:
                break
            if isa == info["isa"]["requested"]:
                rows[f"{operation}.{isa}"]["verdict"] = "requested"
                break
            if not _gives_way(rows[f"{operation}.{isa}"], operation, isa, rival, shape, evidence):
                break
            narrower[shape][operation] = rival
            kernel = f"{operation}.{isa}"
            emit("fallback", f"{kernel} is slower than {rival}", kernel=kernel, shape=shape, reason="slower")
    evidence.save()
    return dict(narrower), [rows[name] for name in sorted(rows)]


def _helpers(operation: str) -> Iterator[str]:
    name, _, format = operation.partition(".")
    if helper := _QUANTIZERS.get(formats()[format].block) if name == "matmul" else _HELPERS.get(name):
        yield helper


def _row(kernel: str, verdict: str, *, cached: bool) -> Row:
    row: Row = {"kernel": kernel, "verdict": verdict, "cached": cached}
    return row | {"rival": None, "ratios": {}, "gives_way": []}


def _verify(kernel: str, key: store.Key, evidence: Evidence) -> Row | None:
    if evidence.recall(kernel, 0) is not None:
        return _row(kernel, "verified", cached=True)
    try:
        _native.verify(kernel, 0, _CASES)
    except UnsupportedError:  # another thread has just switched it off
        return None
    except MismatchError:
        _wrong.add(kernel)
        store.ban(key, kernel)
        return _row(kernel, "wrong_result", cached=False)
    evidence.add(kernel, [])
    return _row(kernel, "verified", cached=False)


def _gives_way(row: Row, operation: str, isa: str, rival: str, shape: Shape, evidence: Evidence) -> bool:
    """Races the two unless that has been done, and writes the outcome into the kernel's row."""
    name = f"{operation}.{isa}/{rival} {shape}"
    if not (ratio := evidence.recall(name, 3)):
        from fatsimd.tuning.probes import slowdown

        found = slowdown(operation, isa, rival, shape, TOO_SLOW)
        evidence.add(name, ratio := [round(x, 4) for x in (found.estimate, found.low, found.high)])
        row["cached"] = False
    row["ratios"][shape] = dict(zip(("estimate", "low", "high"), ratio, strict=True))
    if slower := row["ratios"][shape]["low"] > TOO_SLOW:
        row["gives_way"].append(shape)
    row |= {"rival": f"{operation}.{rival}", "verdict": "slower" if row["gives_way"] else "kept"}
    return bool(slower)
