"""A profile for people: as a table, and as a trace for chrome://tracing or Perfetto."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fatsimd._errors import ArgumentError
from fatsimd.tuning.profiles.profile import Cost, Profile, Rate, add

_MOST_RATES = 12  # a mixture of experts has thousands
_LONGEST_NAME = 60


def table(profile: Profile) -> str:
    parts = [_costs("operation", profile.sites())]
    for axis, name in enumerate(profile.axes):
        histogram: dict[int, Cost] = {}
        for sizes, cost in profile.shapes.items():
            add(histogram, sizes[axis], cost)
        parts.append(_costs(f"{name}, up to", dict(sorted(histogram.items()))))
    parts += (
        _rates(("condition", "held"), profile.conditions),
        _rates(("parameter", "moved"), profile.parameters),
    )
    title = f"{profile.subject}: {profile.calls:,} calls in {profile.seconds:,.3f} s"
    return "\n\n".join([title, *("\n".join(_aligned(rows)) for rows in parts if len(rows) > 1)])


def _costs(title: str, costs: Mapping[Any, Cost]) -> list[Sequence[str]]:
    total = sum(cost.nanoseconds for cost in costs.values())
    rows: list[Sequence[str]] = [(title, "calls", "total ms", "each us", "share")]
    for name, (calls, time) in costs.items():
        numbers = (
            f"{calls:,}",
            f"{time / 1e6:,.2f}",
            f"{time / 1e3 / max(calls, 1):,.1f}",
            f"{time / total:.1%}",
        )
        rows.append((str(name), *numbers))
    return rows


def _rates(titles: tuple[str, str], rates: Mapping[str, Rate]) -> list[Sequence[str]]:
    """Those that were tested least often first, since the many of one sort are tested alike."""
    ordered = sorted(rates.items(), key=lambda item: (item[1].tested, -item[1].held))
    rows: list[Sequence[str]] = [(*titles, "of", "share")]
    rows += [(_short(name), f"{a:,}", f"{b:,}", f"{a / b:.1%}") for name, (a, b) in ordered[:_MOST_RATES]]
    if more := len(ordered[_MOST_RATES:]):
        rows.append((f"and {more:,} more in the JSON", "", "", ""))
    return rows


def _short(name: str) -> str:
    """The setting of a parameter can have a number for each of many lanes."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def _aligned(rows: list[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()


def chrome_trace(profile: Profile) -> dict[str, Any]:
    """In the Trace Event Format, whose times are microseconds."""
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
