"""What checks at first use have found, kept in the process and in `first-use/MACHINE.json`.

A finding is a list of numbers under a name. Of two writers at once one may lose its findings, which
are then made again.
"""

from typing import Any

from fatsimd.core.caches import read_record, write_record

_SCHEMA = 1
_remembered: dict[str, list[float]] = {}  # a cache that cannot be written must not cost a check at every load


class Evidence:
    def __init__(self, machine: str) -> None:
        self._machine, self._name = machine, f"first-use/{machine}.json"
        self._stored = self._read()
        self._added = False

    def recall(self, name: str, count: int) -> list[float] | None:
        """The finding, if there is one of `count` numbers."""
        for source in (_remembered, self._stored):
            if _are_numbers(found := source.get(name), count):
                return _remembered.setdefault(name, found or [])
        return None

    def add(self, name: str, numbers: list[float]) -> None:
        _remembered[name], self._added = numbers, True

    def save(self) -> None:
        if self._added:
            findings = self._read() | _remembered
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
