"""Finds faster settings for one shape of some work. It knows nothing of models or files.

Kernels are verified, the widest is gated on the whole work, each site's candidates are timed alone, and
the winners are confirmed together on the whole work. In any doubt the incumbent stays.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fatsimd import _native
from fatsimd._errors import MismatchError, UnsupportedError
from fatsimd.core.events import emit
from fatsimd.core.statistics import Interval, percentile
from fatsimd.tuning import ab_timer
from fatsimd.tuning.ab_timer import LEAST_GAIN, LEAST_PAIRS, Instruments, Trial
from fatsimd.tuning.settings import BY_REQUEST, Setting, Settings, Shape, operation_of

# None stands for the library's own value, which lies between these.
_TILES: tuple[int | None, ...] = (None, 96, 288, 528)
_PREFETCHES: tuple[int | None, ...] = (None, 256, 512, 1280, 2048)
# A set that cannot win where the operation also has this other one.
_OUTCLASSED_BY = {"sse41": "avx2", "neon": "dotprod"}
_LONGEST_STINT = 1.0  # seconds
_IDLE_SHARE = 0.85  # of its threads' cores, which a run gets on a machine that does nothing else


@dataclass(frozen=True)
class Workload:
    shape: Shape
    threads: int
    sites: Mapping[str, Callable[[Setting], Trial]]  # each site's operations alone, the costliest first
    whole: Callable[[Settings], Trial]
    preview: Trial  # a part of the whole, to learn what the budget allows without overrunning it
    preview_share: float = 1.0
    rows: int = 512  # of a tile
    costs: Mapping[str, float] = field(default_factory=dict)  # each site's measured time, if there is any
    threads_by_cost: Mapping[str, int] = field(default_factory=dict)  # for sites too short to race alone


def _usable_isas(operation: str) -> list[str]:
    kernels = _native.info()["kernels"]
    return [row["isa"] for row in kernels if row["usable"] and row["name"] == f"{operation}.{row['isa']}"]


def _verifies(kernel: str) -> bool:
    try:
        _native.verify(kernel, 0, 4)
    except MismatchError:
        return False
    return True


@dataclass(frozen=True)
class Kernels:
    ban: Callable[[str], None]
    usable: Callable[[str], list[str]] = _usable_isas  # an operation's instruction sets, narrowest first
    verifies: Callable[[str], bool] = _verifies  # raises UnsupportedError if the OS refuses the kernel


@dataclass(frozen=True)
class Outcome:
    settings: Settings
    gain: Interval | None  # on the whole work, if candidates were promoted
    rejected: list[dict[str, Any]]
    seconds_needed: float | None = None  # if there was no time for any candidate


@dataclass(frozen=True)
class _Search:
    workload: Workload
    kernels: Kernels
    instruments: Instruments
    rejected: list[dict[str, Any]] = field(default_factory=list)
    gated: set[str] = field(default_factory=set)  # instruction sets
    refused: set[str] = field(default_factory=set)  # instruction sets, by the OS

    def reject(self, site: str | None, setting: Setting, reason: str, gain: Interval | None = None) -> None:
        row: dict[str, Any] = {"shape": self.workload.shape, "site": site, **setting.changes}
        row |= {"reason": reason, "gain": gain and round(gain.estimate, 4)}
        self.rejected.append(row)
        emit(
            "tuning_rejected", f"{site or 'all sites'}, {setting.changes or 'the defaults'}: {reason}", **row
        )

    def isas(self, site: str) -> list[str]:
        """Those that would run if they were asked for, widest first."""
        rows = 1 if self.workload.shape == "vector" else self.workload.rows
        usable = reversed(self.kernels.usable(operation_of(site)))
        return [isa for isa in usable if isa not in self.refused and rows >= BY_REQUEST.get(isa, 0)]

    def default(self, site: str) -> str:
        """What runs without a request."""
        return next(isa for isa in self.isas(site) if isa not in BY_REQUEST)

    def contenders(self, site: str) -> list[str]:
        """Those that are worth a race, widest first. Scalar is only that where it is the default."""
        isas, default = self.isas(site), self.default(site)
        return [
            isa for isa in isas if isa == default or (isa != "scalar" and _OUTCLASSED_BY.get(isa) not in isas)
        ]


def search(
    workload: Workload,
    incumbent: Settings,
    until: float,
    kernels: Kernels,
    instruments: Instruments,
    progress: Callable[[], None] = lambda: None,
) -> Outcome:
    """`until` is a time of the instruments' timer."""
    state = _Search(workload, kernels, instruments)
    emit("tuning_started", f"{len(workload.sites)} sites, {workload.shape}", shape=workload.shape)
    _verify(state)
    workload.preview.run()  # the first run takes page faults
    preview = ab_timer.stint(workload.preview, min(0.3, (until - instruments.timer()) / 20), instruments)
    pass_seconds, left = preview.seconds / workload.preview_share, until - instruments.timer()
    least = 2 * (LEAST_PAIRS + 1) * pass_seconds  # for one comparison on the whole work
    if left < 1.5 * least:
        state.reject(None, Setting(), "budget")
        return Outcome(_still_usable(state, incumbent), None, state.rejected, 2 * least)

    base = _gate_width(state, incumbent, max(least, left / 5)) if left > 3 * least else incumbent
    progress()
    reserved = max(least, min(left / 3, 2 * ab_timer.MOST_PAIRS * _LONGEST_STINT))
    # Fewer threads win on a busy machine, and would lose once it is idle.
    idle = preview.cores >= _IDLE_SHARE * workload.threads
    best = _still_usable(state, base)
    if idle and left > 4 * least:
        best = _balance(state, best, max(least, left / 8), until - reserved)
    best = _race_sites(state, best, idle, until - reserved, progress)
    base, best = _still_usable(state, base), _still_usable(state, best)
    if best == base:
        return Outcome(base, None, state.rejected)
    gain = _confirm(state, base, best, min(reserved, until - instruments.timer()), pass_seconds)
    if gain:
        choices = {site: setting.changes for site, setting in best.items()}
        message = f"{workload.shape} is {gain.estimate:.2f} times as fast"
        emit("tuning_promoted", message, shape=workload.shape, gain=gain.estimate, choices=choices)
    return Outcome(best if gain else base, gain, state.rejected)


def _verify(state: _Search) -> None:
    for operation in dict.fromkeys(map(operation_of, state.workload.sites)):
        seen = {"scalar"}
        # Asked anew each time, because a ban can make a contender of a narrower set.
        while isa := next((isa for isa in state.contenders(operation) if isa not in seen), None):
            seen.add(isa)
            try:
                if not state.kernels.verifies(f"{operation}.{isa}"):
                    state.kernels.ban(f"{operation}.{isa}")
                    state.reject(operation, Setting(isa), "wrong_result")
            except UnsupportedError:
                state.refused.add(isa)
                state.reject(None, Setting(isa), "os_lacks_support")


def _still_usable(state: _Search, settings: Settings) -> Settings:
    return {
        site: setting
        for site, setting in settings.items()
        if setting.changes and (setting.isa is None or setting.isa in state.isas(site))
    }


def _gate_width(state: _Search, incumbent: Settings, seconds: float) -> Settings:
    """Short runs flatter wide vectors: the clock and the heat follow later, and slow all else too."""
    sites = {
        site: [isa for isa in state.contenders(site) if isa not in BY_REQUEST]
        for site in state.workload.sites
    }
    # Sets from one family share their registers, and so their power draw.
    below = {site: [isa for isa in isas if _width(isa) < _width(isas[0])] for site, isas in sites.items()}
    narrowed = {
        site: replace(incumbent.get(site, Setting()), isa=isas[0])
        for site, isas in below.items()
        if isas and incumbent.get(site, Setting()).isa not in isas
    }
    if not narrowed:
        return incumbent
    narrow = {**incumbent, **narrowed}
    trials = _warmed(state.workload.whole(incumbent), state.workload.whole(narrow))
    if not _same_bits(*trials):
        return incumbent  # the sites' own races will find the culprit
    seconds = min(seconds * LEAST_PAIRS / (LEAST_PAIRS + 1), 4 * LEAST_PAIRS * _LONGEST_STINT)
    stints = ab_timer.sustain(*trials, LEAST_PAIRS, seconds, state.instruments)
    reason = ab_timer.pressure(stints.incumbent, stints.candidate)
    # Pressure only takes the benefit of the doubt away. What is faster even so has paid for it.
    if not (stints.gain.low > LEAST_GAIN or (reason and stints.gain.estimate >= 1)):
        return incumbent
    for isa in dict.fromkeys(isa for site in narrowed for isa in sites[site] if isa not in below[site]):
        state.gated.add(isa)
        state.reject(None, Setting(isa), reason or "slower_sustained")
    return narrow


def _width(isa: str) -> int:
    return 1 if isa.startswith("avx512") else 0


def _balance(state: _Search, base: Settings, seconds: float, until: float) -> Settings:
    """Whether threads pay on a short operation depends on its neighbours, so the whole work decides."""
    changes = {
        site: replace(base.get(site, Setting()), threads=threads)
        for site, threads in state.workload.threads_by_cost.items()
    }
    if (balanced := {**base, **changes}) == base:
        return base
    trials = _warmed(state.workload.whole(base), state.workload.whole(balanced))
    gain = ab_timer.sprint(*trials, seconds, until, state.instruments)
    if gain and gain.low > LEAST_GAIN:
        return balanced
    for site, setting in changes.items():
        state.reject(site, setting, "no_gain" if gain else "budget", gain)
    return base


def _race_sites(
    state: _Search, base: Settings, idle: bool, until: float, progress: Callable[[], None]
) -> Settings:
    best, timer = dict(base), state.instruments.timer
    rounds = [(site, changes) for site in state.workload.sites for changes in _changes(state, site, idle)]
    costs = [state.workload.costs.get(site, 1) for site, _ in rounds]
    for index, (site, changes) in enumerate(rounds):
        incumbent = best.get(site, Setting())
        candidate = replace(incumbent, **changes)
        if candidate == incumbent or candidate.isa not in (None, *state.isas(site)):
            continue
        # A race may take twice its share: most end early, and the costliest sites come first.
        share = 2 * (until - timer()) * costs[index] / sum(costs[index:])
        if share <= 0:
            state.reject(site, candidate, "budget")
        elif _race(state, site, incumbent, candidate, share, until):
            best[site] = candidate
            if incumbent != base.get(site, Setting()):  # that one stays until the winners are confirmed
                state.reject(site, incumbent, "no_gain")
        progress()
    return best


def _changes(state: _Search, site: str, idle: bool) -> list[dict[str, Any]]:
    """Width and threads are tried in every combination, since both draw on the same power and bus."""
    default, most = state.default(site), state.workload.threads
    isas = [None if isa == default else isa for isa in state.contenders(site) if isa not in state.gated]
    if not site.startswith("matmul"):  # its best thread count follows the context's length
        return [{"isa": isa} for isa in isas]
    fewer = sorted({most * quarters // 4 for quarters in (1, 2, 3)} - {0}, reverse=True)
    if not idle:
        for threads in fewer:
            state.reject(site, Setting(threads=threads), "machine_busy")
    pairs = itertools.product(isas, [None, *(fewer if idle else ())])
    knob, values = ("prefetch", _PREFETCHES) if state.workload.shape == "vector" else ("tile", _TILES)
    if state.workload.shape == "few":  # they are less than any tile
        values = ()
    return [*({"isa": isa, "threads": threads} for isa, threads in pairs), *({knob: x} for x in values)]


def _race(
    state: _Search, site: str, incumbent: Setting, candidate: Setting, share: float, until: float
) -> bool:
    """Whether the candidate is to be promoted."""
    trials = _warmed(*map(state.workload.sites[site], (incumbent, candidate)))
    gain = ab_timer.sprint(*trials, share, until, state.instruments) if _same_bits(*trials) else None
    if not _same_bits(*trials):
        _ban_wrong(state, site, dict(zip((incumbent, candidate), trials, strict=True)))
        return False
    if gain and gain.low > LEAST_GAIN:
        return True
    state.reject(site, candidate, "no_gain" if gain else "budget", gain)
    return False


def _ban_wrong(state: _Search, site: str, trials: Mapping[Setting, Trial]) -> None:
    """Two kernels disagree, and the incumbent may be the wrong one. The scalar reference decides."""
    reference, default = state.workload.sites[site](Setting("scalar")), state.default(site)
    reference.run()
    for setting, trial in trials.items():
        if not _same_bits(trial, reference):
            isa = setting.isa or default
            state.reject(site, replace(setting, isa=isa), "wrong_result")
            if isa != "scalar":
                state.kernels.ban(f"{operation_of(site)}.{isa}")


def _confirm(
    state: _Search, base: Settings, best: Settings, seconds: float, pass_seconds: float
) -> Interval | None:
    """The gain on the whole work, or None if the winners are rejected. One test, of a size fixed before."""
    changed = [site for site in {**base, **best} if best.get(site) != base.get(site)]
    pairs = min(int(seconds / pass_seconds / 2) - 1, ab_timer.MOST_PAIRS)
    gain, reason = None, None
    if pairs < LEAST_PAIRS // 2:
        reason = "budget"
    else:
        trials = _warmed(state.workload.whole(base), state.workload.whole(best))
        stints = ab_timer.sustain(*trials, pairs, seconds * pairs / (pairs + 1), state.instruments)
        gain, cores = stints.gain, percentile([stint.cores for stint in stints.incumbent], 25)
        fewer = any(best.get(site, Setting()).threads for site in changed)
        if not _same_bits(*trials):
            reason = "wrong_result"
        elif fewer and cores < _IDLE_SHARE * state.workload.threads:
            reason = "machine_busy"
        else:
            reason = ab_timer.pressure(stints.candidate, stints.incumbent)
            reason = reason or (None if gain.low > 1 and gain.estimate > LEAST_GAIN else "not_confirmed")
    for site in changed:
        if reason:
            state.reject(site, best.get(site, Setting()), reason, gain)
        else:
            state.reject(site, base.get(site, Setting()), "no_gain")
    return None if reason else gain


def _warmed(first: Trial, second: Trial) -> tuple[Trial, Trial]:
    first.run()
    second.run()
    return first, second


def _same_bits(first: Trial, second: Trial) -> bool:
    """The payloads of NaNs are no part of the promise."""
    a, b = (bytes(trial.result) for trial in (first, second))
    words = zip(memoryview(a).cast("I"), memoryview(b).cast("I"), strict=True)
    return a == b or all(x == y or min(x & 0x7FFFFFFF, y & 0x7FFFFFFF) > 0x7F800000 for x, y in words)
