"""What can be tuned, and what a tuning comes to."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fatsimd._errors import ArgumentError
from fatsimd.core.checks import MAX_THREADS
from fatsimd.core.planner import Choices

Shape = Literal["vector", "few", "tile"]
SHAPES: tuple[Shape, ...] = ("vector", "tile")  # the library's: one row, or more
FEW_ROWS = 16  # from 2 up to this, a batch runs as a tile does, unless the tuning has "few"
# Sets that the library never chooses by itself, with the fewest rows for which it honours a request.
BY_REQUEST = {"amx": 16}


@dataclass(frozen=True)
class Setting:
    """How one site runs one shape. None is the library's own choice."""

    isa: str | None = None
    threads: int | None = None
    tile: int | None = None
    prefetch: int | None = None

    @property
    def changes(self) -> dict[str, int | str]:
        return {name: value for name, value in vars(self).items() if value is not None}


Settings = Mapping[str, Setting]  # by site
Tuning = Mapping[Shape, Settings]


def enabled() -> bool:
    value = os.environ.get("FATSIMD_TUNE", "")
    if value.lower() not in ("", "on", "off"):
        raise ArgumentError(f'FATSIMD_TUNE is {value!r}; it must be "on" or "off"')
    return value.lower() != "off"


def operation_of(site: str) -> str:
    """The registry's name, to which an instruction set is appended to name a kernel."""
    return site.partition(" ")[0]


def shape_of(rows: int) -> Shape:
    return "vector" if rows == 1 else "few" if rows <= FEW_ROWS else "tile"


def settings_for(tuning: Tuning, shape: Shape) -> Settings:
    return tuning.get(shape, tuning.get("tile", {}) if shape == "few" else {})


def choices_of(tuning: Tuning, many: Shape = "tile") -> Choices:
    """For a plan whose batches of more than one row are of the shape `many`."""
    choices = {}
    both = settings_for(tuning, "vector"), settings_for(tuning, many)
    for site in {site for settings in both for site in settings}:
        vector, tile = (settings.get(site, Setting()) for settings in both)
        fields = {
            "vector_isa": vector.isa,
            "vector_threads": vector.threads or MAX_THREADS,  # or it would follow `threads`
            "prefetch": vector.prefetch,
            "tile_isa": tile.isa,
            "threads": tile.threads,
            "tile": tile.tile,
        }
        choices[site] = {name: value for name, value in fields.items() if value is not None}
    return choices
