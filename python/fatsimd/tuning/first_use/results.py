"""The results of checks at first use, kept in the process and in the cache's `first-use/MACHINE.json`.

A result is a list of numbers under a name. If two processes write at once, one may lose its results; those
checks are then repeated.
"""

from typing import Any

from fatsimd.core.caches import read_record, write_record

_SCHEMA = 1
_in_process: dict[str, list[float]] = {}  # so that an unwritable cache does not cost a check at every load


class Results:
    def __init__(self, machine: str) -> None:
        self._machine, self._name = machine, f"first-use/{machine}.json"
        self._stored = self._read()
        self._has_changed = False

    def get(self, name: str, count: int) -> list[float] | None:
        """The result, if there is one of `count` numbers."""
        for source in (_in_process, self._stored):
            if _are_numbers(source.get(name), count):
                return _in_process.setdefault(name, source[name])
        return None

    def put(self, name: str, numbers: list[float]) -> None:
        _in_process[name], self._has_changed = numbers, True

    def save(self) -> None:
        if self._has_changed:
            findings = self._read() | _in_process
            write_record(self._name, _SCHEMA, {"machine": self._machine, "findings": findings})

    def _read(self) -> dict[str, Any]:
        record = read_record(self._name, _SCHEMA) or {}
        findings = record.get("findings")
        return findings if record.get("machine") == self._machine and isinstance(findings, dict) else {}


def _are_numbers(found: Any, count: int) -> bool:
    """They go into receipts, which must stay valid JSON."""
    return (
        isinstance(found, list)
        and len(found) == count
        and all(isinstance(number, float) and 0 <= number < 1e300 for number in found)
    )
