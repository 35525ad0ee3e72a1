"""What a model's profile asks of its plan: which batches take the time, and which sites in them."""

from collections.abc import Mapping
from typing import NamedTuple

from fatsimd._errors import ArgumentError
from fatsimd.llm.graph.network import Network
from fatsimd.tuning.profiles.profile import Cost, Profile, Sizes
from fatsimd.tuning.settings import FEW_ROWS, Shape

AXES = ("rows", "depth")
# Prompts go first, so that if a budget is too small for them, it is not lost.
_ROWS: dict[Shape, tuple[int, float]] = {
    "tile": (FEW_ROWS + 1, float("inf")),
    "few": (2, FEW_ROWS),
    "vector": (1, 1),
}
_RARE = 0.02  # of the time
_NANOSECONDS_PER_THREAD = 10_000  # less hardly pays for the handover and for moving rows between caches


class Demand(NamedTuple):
    """The batches of one shape."""

    share: float  # of the time
    rows: int  # and `depth` are the medians, by time
    depth: int
    sites: Mapping[str, Cost]  # the costliest first

    @property
    def shares(self) -> dict[str, float]:
        total = sum(cost.nanoseconds for cost in self.sites.values())
        return {site: cost.nanoseconds / total for site, cost in self.sites.items()}

    def threads_by_cost(self, network: Network, threads: int) -> dict[str, int]:
        """For the sites whose calls were too short for so many. The library can only estimate that.

        Attention is left out, as are prompts, since their next call may be a hundred times as long.
        """
        if self.rows > FEW_ROWS:
            return {}
        ours = {operation.site for operation in network.graph.operations if operation.name != "attention"}
        fitting = {
            site: max(threads * cost.nanoseconds // cost.calls // _NANOSECONDS_PER_THREAD, 1)
            for site, cost in self.sites.items()
            if site in ours and cost.calls  # a window may hold only the end of a call
        }
        return {site: count for site, count in fitting.items() if count < threads}


def demands(profile: Profile) -> dict[Shape, Demand]:
    if profile.axes != AXES:
        raise ArgumentError(f"the profile of {profile.subject} is not a model's; give one that is")
    found = {}
    for shape, (least, most) in _ROWS.items():
        times = {
            sizes: cost.nanoseconds for sizes, cost in profile.shapes.items() if least <= sizes[0] <= most
        }
        if times and (share := sum(times.values()) / 1e9 / profile.seconds) >= _RARE:
            found[shape] = Demand(share, _median(times, 0), _median(times, 1), profile.sites(least, most))
    return found


def _median(times: Mapping[Sizes, int], axis: int) -> int:
    left = sum(times.values()) / 2
    for sizes in sorted(times, key=lambda sizes: sizes[axis]):
        if (left := left - times[sizes]) <= 0:
            break
    return sizes[axis]
