"""Times two ways of doing the same work, in turns, so that whatever else the machine does hits both."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fatsimd.core import sensors
from fatsimd.core.sensors import Reading
from fatsimd.core.statistics import Interval, percentile, ratio_interval

LEAST_GAIN = 1.01
LEAST_PAIRS, MOST_PAIRS = 6, 48
_HOT_CELSIUS, _HOTTER_CELSIUS = 90, 3
_CLOCK_DROP = 0.9


@dataclass(frozen=True)
class Instruments:
    timer: Callable[[], float] = time.perf_counter
    cpu_timer: Callable[[], float] = time.process_time
    clock_mhz: Callable[[], Reading] = sensors.clock_mhz
    temperature_celsius: Callable[[], Reading] = sensors.temperature_celsius


@dataclass(frozen=True)
class Trial:
    run: Callable[[], None]
    result: Any  # the buffer of float32 that `run` writes
    prepare: Callable[[], None] = lambda: None  # before each run, and not timed


class Stint(NamedTuple):
    """Some runs of one trial without a break, and the sensors as they ended."""

    seconds: float  # of one run
    cores: float  # that the process got, on average
    megahertz: float | None
    celsius: float | None


class Stints(NamedTuple):
    incumbent: list[Stint]
    candidate: list[Stint]

    @property
    def gain(self) -> Interval:
        incumbent, candidate = ([stint.seconds for stint in side] for side in self)
        return ratio_interval(incumbent, candidate)


def time_once(trial: Trial, instruments: Instruments) -> float:
    trial.prepare()
    start = instruments.timer()
    trial.run()
    return max(instruments.timer() - start, 1e-9)


def sprint(
    incumbent: Trial, candidate: Trial, share: float, until: float, instruments: Instruments
) -> Interval | None:
    """The candidate's gain, from single runs until it is clear or has had its `share` of seconds.

    None if the time `until` came too early to say anything.
    """
    trials, gain = (incumbent, candidate), None
    seconds: tuple[list[float], list[float]] = ([], [])
    start = instruments.timer()
    for pairs in range(1, MOST_PAIRS + 1):
        for side in _order(pairs):
            seconds[side].append(time_once(trials[side], instruments))
        if pairs >= LEAST_PAIRS:
            gain = ratio_interval(*seconds, 0.99)  # stricter, because it is looked at after every pair
            if gain.low > LEAST_GAIN or gain.high < LEAST_GAIN or instruments.timer() > start + share:
                break
        if (now := instruments.timer()) + (now - start) / pairs > until:
            break
    return gain


def stint(trial: Trial, seconds: float, instruments: Instruments) -> Stint:
    """At least one run. Only the later half counts: by then clocks and caches have settled."""
    start, cpu_start = instruments.timer(), instruments.cpu_timer()
    runs = [time_once(trial, instruments)]
    while (elapsed := instruments.timer() - start) + runs[-1] < seconds:
        runs.append(time_once(trial, instruments))
    cores, settled = (instruments.cpu_timer() - cpu_start) / max(elapsed, 1e-9), runs[len(runs) // 2 :]
    readings = instruments.clock_mhz().value, instruments.temperature_celsius().value
    return Stint(sum(settled) / len(settled), cores, *readings)


def sustain(
    incumbent: Trial, candidate: Trial, pairs: int, seconds: float, instruments: Instruments
) -> Stints:
    """Spends `seconds` on stints, which are long enough for a lowered clock or heat to show."""
    trials, stints = (incumbent, candidate), Stints([], [])
    for pair in range(pairs):
        for side in _order(pair):
            stints[side].append(stint(trials[side], seconds / (2 * pairs), instruments))
    return stints


def pressure(stints: Sequence[Stint], rival: Sequence[Stint]) -> str | None:
    """What `stints` did to the machine that their rival did not, as a reason code."""
    celsius, rival_celsius = (_median([stint.celsius for stint in side]) for side in (stints, rival))
    if celsius and rival_celsius and celsius >= max(_HOT_CELSIUS, rival_celsius + _HOTTER_CELSIUS):
        return "thermal_pressure"
    clock, rival_clock = (_median([stint.megahertz for stint in side]) for side in (stints, rival))
    return "clock_drop" if clock and rival_clock and clock < _CLOCK_DROP * rival_clock else None


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return percentile(known, 50) if known else None


def _order(pair: int) -> tuple[int, int]:
    """AB, BA, AB: neither always inherits the other's caches, and a steady drift cancels."""
    return (0, 1) if pair % 2 else (1, 0)
