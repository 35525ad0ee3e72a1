"""A profile's parts for people: as text tables, and as a trace for chrome://tracing or Perfetto."""

from collections.abc import Mapping, Sequence
from typing import Any

from fatsimd._errors import ArgumentError
from fatsimd.tuning.profiles.tables import Cost, Rate, Span

_MAX_RATES = 12  # a mixture of experts has thousands
_MAX_NAME_LENGTH = 60  # a parameter's value, which is part of a name, can have a number for each lane


def cost_table(title: str, costs: Mapping[Any, Cost]) -> str:
    total = sum(cost.nanoseconds for cost in costs.values())
    rows = []
    for name, (calls, time) in costs.items():
        total_ms, each_us = time / 1e6, time / 1e3 / max(calls, 1)
        rows.append((str(name), f"{calls:,}", f"{total_ms:,.2f}", f"{each_us:,.1f}", f"{time / total:.1%}"))
    return _aligned((title, "calls", "total ms", "each us", "share"), rows)


def rate_table(title: str, verb: str, rates: Mapping[str, Rate]) -> str:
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


def trace_events(subject: str, spans: Sequence[Span]) -> dict[str, Any]:
    """The spans in Chrome's Trace Event Format, whose times are microseconds."""
    if not spans:
        raise ArgumentError(
            f"the profile of {subject} was sampled, or nothing ran, so it has no spans; "
            "make one with `fatsimd profile run`"
        )
    origin = min(span.start for span in spans)
    events = [{"name": "process_name", "ph": "M", "pid": 1, "args": {"name": subject}}]
    events += [
        {"name": name, "ph": "X", "pid": 1, "tid": track, "ts": (start - origin) / 1e3, "dur": length / 1e3}
        for name, track, start, length in spans
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
