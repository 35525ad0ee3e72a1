"""Collects a profile while the work runs."""

import threading
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.profiles.tables import MAX_SPANS, TABLES, Cost, Rate, Sizes, Span, add


class Recorder:
    """Any thread may add to it or read it. Keep the number of names and sizes small: see `bucket`."""

    def __init__(self, subject: str, axes: tuple[str, ...]) -> None:
        self._subject, self._axes = subject, axes
        self._tables: dict[str, dict[Any, Any]] = {name: {} for name in TABLES}
        self._spans: list[Span] = []
        self._sources: list[Callable[[], None]] = []
        self._tables_lock, self._sources_lock = threading.Lock(), threading.Lock()

    def follow(self, source: Callable[[], None]) -> None:
        """For counters that are kept elsewhere: `profile` first calls `source`, which adds their increase."""
        self._sources.append(source)

    def shape(self, sizes: Sizes, calls: int, nanoseconds: int) -> None:
        self._add("shapes", sizes, Cost(calls, nanoseconds))

    def operation(self, site: str, size: int, calls: int, nanoseconds: int) -> None:
        self._add("operations", (site, size), Cost(calls, nanoseconds))

    def condition(self, name: str, held: int, tested: int = 1) -> None:
        self._add("conditions", name, Rate(held, tested))

    def parameter(self, name: str, moved: int, blocks: int = 1) -> None:
        self._add("parameters", name, Rate(moved, blocks))

    def spans(self, spans: Iterable[Span]) -> None:
        """Only the first `MAX_SPANS` are kept."""
        with self._tables_lock:
            self._spans += islice(spans, MAX_SPANS - len(self._spans))

    def profile(self) -> Profile:
        """All that has been recorded so far."""
        with self._sources_lock:
            for source in self._sources:
                source()
        with self._tables_lock:
            tables = {name: dict(table) for name, table in self._tables.items()}
            return Profile(self._subject, self._axes, **tables, spans=tuple(self._spans))

    def _add(self, table: str, key: Any, value: Cost | Rate) -> None:
        if value[1]:
            with self._tables_lock:
                add(self._tables[table], key, value)
