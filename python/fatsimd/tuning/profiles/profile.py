"""What some work was seen to do. All of it is counts, so profiles add up and subtract."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fatsimd._errors import ArgumentError

MOST_ROWS = 8192  # of each table
MOST_SPANS = 20_000

Sizes = tuple[int, ...]  # of a batch or block, along the profile's axes


class Cost(NamedTuple):
    calls: int
    nanoseconds: int


class Rate(NamedTuple):
    held: int
    tested: int


class Span(NamedTuple):
    """Spans of one track nest by their times."""

    name: str
    track: int
    start: int  # nanoseconds
    nanoseconds: int


# Each table, with the type of its values. Where the second number is smallest, a full table loses rows.
TABLES: dict[str, type[Cost] | type[Rate]] = {
    "shapes": Cost,
    "operations": Cost,
    "conditions": Rate,
    "parameters": Rate,
}


@dataclass(frozen=True)
class Profile:
    subject: str  # a model's or a program's name
    axes: tuple[str, ...]  # such as rows and depth, or frames
    shapes: Mapping[Sizes, Cost] = field(default_factory=dict)  # whole batches or blocks
    operations: Mapping[tuple[str, int], Cost] = field(default_factory=dict)  # by site and the first size
    conditions: Mapping[str, Rate] = field(default_factory=dict)
    parameters: Mapping[str, Rate] = field(default_factory=dict)  # the blocks in which each moved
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
        """Both together, with the later recording of spans."""
        if (self.subject, self.axes) != (other.subject, other.axes):
            raise ArgumentError(
                f"a profile of {self.subject} cannot be merged with one of {other.subject}; keep them apart"
            )
        return replace(_combined(self, other, 1), spans=other.spans or self.spans)

    # These three are users' doors to `views` and `files`, which are built on this module.

    def __str__(self) -> str:
        from fatsimd.tuning.profiles.views import table

        return table(self)

    def save(self, path: str | os.PathLike[str] | None = None) -> None:
        """Writes it as JSON; without a path, adds it to its subject's stored profile."""
        from fatsimd.tuning.profiles import files

        if path is None:
            files.store(self)
        else:
            files.write_profile(self, path)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Profile":
        from fatsimd.tuning.profiles.files import read_profile

        return read_profile(path)

    def since(self, earlier: "Profile") -> "Profile":
        """What has been added to `earlier`."""
        return replace(_combined(self, earlier, -1), spans=())

    def scaled(self, factor: float) -> "Profile":
        return replace(_combined(Profile(self.subject, self.axes), self, factor), spans=self.spans)


def add(table: dict[Any, Any], key: Any, value: Cost | Rate) -> None:
    first, second = table.get(key, (0, 0))
    table[key] = type(value)(first + value[0], second + value[1])


def _combined(base: Profile, other: Profile, factor: float) -> Profile:
    tables: dict[str, Any] = {}
    for name, kind in TABLES.items():
        table = dict(getattr(base, name))
        for key, (first, second) in getattr(other, name).items():
            # Away from zero, or a parameter that once moved could come to count as fixed.
            add(table, key, kind(round(first * factor) or min(first, 1), round(second * factor)))
        kept = [key for key, value in table.items() if value[1] > 0]
        if len(kept) > MOST_ROWS:
            kept = sorted(kept, key=lambda key: -table[key][1])[:MOST_ROWS]
        tables[name] = {key: table[key] for key in kept}
    return replace(base, **tables)


def bucket(size: int) -> int:
    """Rounds up so that a histogram stays short: exact up to 16, and then 24, 32, 48, 64, 96..."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return size if size <= 16 else -(-size // step) * step
