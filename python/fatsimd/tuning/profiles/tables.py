"""A profile's tables. Each row is a pair of counts, so tables can be added up."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_ROWS = 8192  # of each table
MAX_SPANS = 20_000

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
