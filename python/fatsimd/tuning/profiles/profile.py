"""A profile, which counts what some work did, and its forms as text and as JSON."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fatsimd._errors import ArgumentError, FileError
from fatsimd.core.output_files import writing
from fatsimd.core.text_files import read_text, source_name
from fatsimd.tuning.profiles import cache
from fatsimd.tuning.profiles.tables import MAX_ROWS, MAX_SPANS, TABLES, Cost, Rate, Sizes, Span, add

_SCHEMA = 1
# A stored profile is scaled down to this much work before more is added, so that old counts fade.
_STORED_SECONDS = 3600
_MAX_RATES = 12  # rows of a table as text; a mixture of experts has thousands
_MAX_NAME_LENGTH = 60  # a parameter's value, which is part of a name, can have a number for each lane


@dataclass(frozen=True)
class Profile:
    subject: str  # a model's or a program's name
    axes: tuple[str, ...]  # such as rows and depth, or frames
    shapes: Mapping[Sizes, Cost] = field(default_factory=dict)  # whole batches or blocks
    operations: Mapping[tuple[str, int], Cost] = field(default_factory=dict)  # by site and the first size
    conditions: Mapping[str, Rate] = field(default_factory=dict)
    parameters: Mapping[str, Rate] = field(default_factory=dict)  # the blocks in which each changed
    spans: tuple[Span, ...] = field(default=(), repr=False)

    @property
    def calls(self) -> int:
        return sum(cost.calls for cost in self.shapes.values())

    @property
    def seconds(self) -> float:
        return sum(cost.nanoseconds for cost in self.shapes.values()) / 1e9

    def sites(self, least: int = 0, most: float = float("inf")) -> dict[str, Cost]:
        """Each site's cost where the first size was within those bounds, the costliest first."""
        totals: dict[str, Cost] = {}
        for (site, size), cost in self.operations.items():
            if least <= size <= most:
                add(totals, site, cost)
        return dict(sorted(totals.items(), key=lambda item: -item[1].nanoseconds))

    def __add__(self, other: "Profile") -> "Profile":
        """The sum of the counts. Spans cannot be added, so it has those of `other`, if that has any."""
        if (self.subject, self.axes) != (other.subject, other.axes):
            raise ArgumentError(
                f"a profile of {self.subject} cannot be merged with one of {other.subject}; keep them apart"
            )
        return replace(_combined(self, other, 1), spans=other.spans or self.spans)

    def since(self, earlier: "Profile") -> "Profile":
        """The counts that were added after `earlier` was taken."""
        return replace(_combined(self, earlier, -1), spans=())

    def scaled(self, factor: float) -> "Profile":
        return replace(_combined(Profile(self.subject, self.axes), self, factor), spans=self.spans)

    def __str__(self) -> str:
        parts = [f"{self.subject}: {self.calls:,} calls in {self.seconds:,.3f} s"]
        parts.append(_cost_table("operation", self.sites()))
        for axis, name in enumerate(self.axes):
            histogram: dict[int, Cost] = {}
            for sizes, cost in self.shapes.items():
                add(histogram, sizes[axis], cost)
            parts.append(_cost_table(f"{name}, up to", dict(sorted(histogram.items()))))
        parts.append(_rate_table("condition", "held", self.conditions))
        parts.append(_rate_table("parameter", "moved", self.parameters))
        return "\n\n".join(filter(None, parts))

    def save(self, path: str | os.PathLike[str] | None = None) -> None:
        """Writes it as JSON; without a path, adds it to its subject's stored profile."""
        if path is not None:
            with writing(path) as file:
                file.write(to_json(self).encode())
            return
        with cache.lock():  # any number of processes may add to one subject at once
            total = Profile(self.subject, self.axes)
            if (earlier := stored_profile(self.subject)) and earlier.axes == self.axes and earlier.seconds:
                total = earlier.scaled(min(_STORED_SECONDS / earlier.seconds, 1))
            cache.write(self.subject, to_json(total + self))

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Profile":
        name, advice = source_name(path), "make one with `fatsimd profile run --output FILE`"
        try:
            document = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise FileError(f"{name}: is not JSON ({error}), so it is no profile; {advice}") from None
        if not isinstance(document, dict) or document.get("kind") != "profile":
            raise FileError(f"{name}: is JSON, but no profile; {advice}")
        if (schema := document.get("schema")) != _SCHEMA:
            raise FileError(
                f"{name}: has schema {schema!r:.20}, but this fatsimd reads {_SCHEMA}; upgrade it"
            )
        try:
            return _from_document(document)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise FileError(f"{name}: the profile is damaged ({cause}); {advice}") from None


def stored_profile(subject: str | None = None) -> Profile | None:
    """The subject's profile in the cache, or without a subject the latest. Damaged files are skipped."""
    for path in cache.files(subject):
        with contextlib.suppress(FileError):
            return Profile.read(path)
    return None


def _combined(base: Profile, other: Profile, factor: float) -> Profile:
    """`base` plus `factor` times `other`. A table that is too long keeps its rows with most time or tests."""
    tables: dict[str, Any] = {}
    for name, kind in TABLES.items():
        table = dict(getattr(base, name))
        for key, (first, second) in getattr(other, name).items():
            # A count that is not 0 never rounds to 0: a parameter that once changed must not look fixed.
            add(table, key, kind(round(first * factor) or min(first, 1), round(second * factor)))
        kept = [key for key, value in table.items() if value[1] > 0]
        if len(kept) > MAX_ROWS:
            kept = sorted(kept, key=lambda key: -table[key][1])[:MAX_ROWS]
        tables[name] = {key: table[key] for key in kept}
    return replace(base, **tables)


def _cost_table(title: str, costs: Mapping[Any, Cost]) -> str:
    total = sum(cost.nanoseconds for cost in costs.values())
    rows = []
    for name, (calls, time) in costs.items():
        total_ms, each_us = time / 1e6, time / 1e3 / max(calls, 1)
        rows.append((str(name), f"{calls:,}", f"{total_ms:,.2f}", f"{each_us:,.1f}", f"{time / total:.1%}"))
    return _aligned((title, "calls", "total ms", "each us", "share"), rows)


def _rate_table(title: str, verb: str, rates: Mapping[str, Rate]) -> str:
    """The least often tested come first, so that the many picks of experts do not crowd out the rest."""
    ordered = sorted(rates.items(), key=lambda item: (item[1].tested, -item[1].held))
    rows = [
        (_shortened(name), f"{held:,}", f"{tested:,}", f"{held / tested:.1%}")
        for name, (held, tested) in ordered[:_MAX_RATES]
    ]
    if len(ordered) > _MAX_RATES:
        rows.append((f"and {len(ordered) - _MAX_RATES:,} more in the JSON", "", "", ""))
    return _aligned((title, verb, "of", "share"), rows)


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 3]}..."


def _aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Empty if there are no rows."""
    first, *widths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    lines = (
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in (header, *rows)
    )
    return "\n".join(map(str.rstrip, lines)) if rows else ""


def to_document(profile: Profile) -> dict[str, Any]:
    def rates(table: Any) -> list[dict[str, Any]]:
        return [{"name": name, **rate._asdict()} for name, rate in table.items()]

    return {
        "schema": _SCHEMA,
        "kind": "profile",
        "subject": profile.subject,
        "axes": list(profile.axes),
        "shapes": [{"sizes": list(key), **cost._asdict()} for key, cost in sorted(profile.shapes.items())],
        "operations": [
            {"site": site, "size": size, **cost._asdict()}
            for (site, size), cost in sorted(profile.operations.items())
        ],
        "conditions": rates(profile.conditions),
        "parameters": rates(profile.parameters),
        "spans": [list(span) for span in profile.spans],
    }


def to_json(profile: Profile) -> str:
    return json.dumps(to_document(profile), separators=(",", ":")) + "\n"


def to_trace(profile: Profile) -> dict[str, Any]:
    """The spans in Chrome's Trace Event Format, whose times are microseconds."""
    if not profile.spans:
        raise ArgumentError(
            f"the profile of {profile.subject} was sampled, or nothing ran, so it has no spans; "
            "make one with `fatsimd profile run`"
        )
    origin = min(span.start for span in profile.spans)
    events = [{"name": "process_name", "ph": "M", "pid": 1, "args": {"name": profile.subject}}]
    events += [
        {"name": name, "ph": "X", "pid": 1, "tid": track, "ts": (start - origin) / 1e3, "dur": length / 1e3}
        for name, track, start, length in profile.spans
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _from_document(document: dict[str, Any]) -> Profile:
    def cost(row: Any) -> Cost:
        return Cost(_count(row["calls"], 1), _count(row["nanoseconds"], 1))

    def rates(rows: Any) -> dict[str, Rate]:
        return {
            _text(row["name"]): Rate(_count(row["held"], 0, _count(row["tested"], 1)), row["tested"])
            for row in rows
        }

    axes = tuple(map(_text, document["axes"]))
    shapes = {tuple(map(_count, row["sizes"])): cost(row) for row in document["shapes"]}
    if not axes or any(len(sizes) != len(axes) for sizes in shapes):
        raise ValueError("its shapes do not match its axes")
    if any(len(document[name]) > MAX_ROWS for name in TABLES) or len(document["spans"]) > MAX_SPANS:
        raise ValueError("a table is too long")
    return Profile(
        _text(document["subject"]),
        axes,
        shapes,
        {(_text(row["site"]), _count(row["size"])): cost(row) for row in document["operations"]},
        rates(document["conditions"]),
        rates(document["parameters"]),
        tuple(Span(_text(name), *map(_count, numbers)) for name, *numbers in document["spans"]),
    )


def _count(value: Any, least: int = 0, most: int = 1 << 80) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{value!r:.30} is no possible count")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.30} is no name")
    return value
