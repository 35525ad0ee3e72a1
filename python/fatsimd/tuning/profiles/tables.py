"""A profile's tables, and their form as text. Each row is a pair of counts, so tables can be added up."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MAX_ROWS = 8192  # of each table
MAX_SPANS = 20_000
_MAX_RATES = 12  # a mixture of experts has thousands
_MAX_NAME_LENGTH = 60  # a parameter's value, which is part of a name, can have a number for each lane

Sizes = tuple[int, ...]  # of a batch or block, along the profile's axes


class Cost(NamedTuple):
    calls: int
    nanoseconds: int


class Rate(NamedTuple):
    """How often a condition was true, out of how often it was tested."""

    held: int
    tested: int


class Span(NamedTuple):
    """An interval of a trace. Spans of one track nest by their times."""

    name: str
    track: int
    start: int  # nanoseconds
    nanoseconds: int


# The tables of a profile, each with the type of its rows.
TABLES: dict[str, type[Cost] | type[Rate]] = {
    "shapes": Cost,
    "operations": Cost,
    "conditions": Rate,
    "parameters": Rate,
}


def add(table: dict[Any, Any], key: Any, value: Cost | Rate) -> None:
    first, second = table.get(key, (0, 0))
    table[key] = type(value)(first + value[0], second + value[1])


def bucket(size: int) -> int:
    """Rounds up so that a histogram stays short: exact up to 16, and then 24, 32, 48, 64, 96..."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return size if size <= 16 else -(-size // step) * step


def size_quantile(shapes: Mapping[Sizes, Cost], axis: int, share: float) -> int:
    """The least size on that axis such that the calls up to it took that share of the time."""
    left = share * sum(cost.nanoseconds for cost in shapes.values())
    for sizes in sorted(shapes, key=lambda sizes: sizes[axis]):
        if (left := left - shapes[sizes].nanoseconds) <= 0:
            break
    return sizes[axis]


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
