"""How the tuner compares two benchmarks: in single runs, or in sustained samples with the sensors read."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fatsimd.core.sensors import Reading, clock_mhz, temperature_celsius
from fatsimd.core.statistics import percentile
from fatsimd.tuning.ab_test import ABTest, Criteria, Result

MIN_PAIRS, MAX_PAIRS = 6, 48
_HOT_CELSIUS, _HOTTER_CELSIUS = 90, 3
_CLOCK_DROP = 0.9


@dataclass(frozen=True)
class Sensors:
    """All that the tuner reads of the machine, so that a test can simulate one."""

    timer: Callable[[], float] = time.perf_counter
    cpu_timer: Callable[[], float] = time.process_time
    clock_mhz: Callable[[], Reading] = clock_mhz
    temperature_celsius: Callable[[], Reading] = temperature_celsius


@dataclass(frozen=True)
class Benchmark:
    run: Callable[[], None]
    result: Any  # the buffer of float32 that `run` writes
    prepare: Callable[[], None] = lambda: None  # before each run, and not timed

    def seconds(self, sensors: Sensors) -> float:
        """Times one run."""
        self.prepare()
        start = sensors.timer()
        self.run()
        return max(sensors.timer() - start, 1e-9)


class SustainedSample(NamedTuple):
    """Runs of one benchmark without a break, and the sensors' readings at their end."""

    seconds: float  # of one run
    cores: float  # that the process got, on average
    megahertz: float | None
    celsius: float | None


def compare_runs(
    baseline: Benchmark, candidate: Benchmark, allowance: float, deadline: float, sensors: Sensors
) -> Result | None:
    """An A/B test on single runs. It overruns its `allowance` of seconds only to reach the first look.

    None if even that could not be reached by the `deadline`.
    """
    test, start = ABTest(Criteria(MIN_PAIRS, MAX_PAIRS, may_win_early=True)), sensors.timer()

    def is_out_of_time() -> bool:
        elapsed = sensors.timer() - start
        end_of_next_pair = start + elapsed + elapsed / test.pairs
        return end_of_next_pair > deadline or (test.pairs >= MIN_PAIRS and elapsed > allowance)

    return test.run(lambda: baseline.seconds(sensors), lambda: candidate.seconds(sensors), is_out_of_time)


def compare_sustained(
    baseline: Benchmark, candidate: Benchmark, criteria: Criteria, seconds: float, sensors: Sensors
) -> tuple[Result, list[SustainedSample], list[SustainedSample]]:
    """An A/B test that spends `seconds` on samples long enough for heat or a lowered clock to show.

    Also returns the baseline's samples and the candidate's.
    """
    taken: tuple[list[SustainedSample], list[SustainedSample]] = [], []

    def sample(benchmark: Benchmark, samples: list[SustainedSample]) -> float:
        samples.append(sustained_sample(benchmark, seconds / (2 * criteria.max_pairs), sensors))
        return samples[-1].seconds

    result = ABTest(criteria).run(lambda: sample(baseline, taken[0]), lambda: sample(candidate, taken[1]))
    assert result  # it has no deadline
    return result, *taken


def sustained_sample(benchmark: Benchmark, seconds: float, sensors: Sensors) -> SustainedSample:
    """At least one run. Only the later half of the runs counts: by then clocks and caches have settled."""
    start, cpu_start = sensors.timer(), sensors.cpu_timer()
    runs = [benchmark.seconds(sensors)]
    while (elapsed := sensors.timer() - start) + runs[-1] < seconds:
        runs.append(benchmark.seconds(sensors))
    cores, settled = (sensors.cpu_timer() - cpu_start) / max(elapsed, 1e-9), runs[len(runs) // 2 :]
    readings = sensors.clock_mhz().value, sensors.temperature_celsius().value
    return SustainedSample(sum(settled) / len(settled), cores, *readings)


def throttling(samples: Sequence[SustainedSample], others: Sequence[SustainedSample]) -> str | None:
    """The reason code, if the CPU ran hotter or at a lower clock in `samples` than in the `others`."""
    celsius, other_celsius = (_median([each.celsius for each in group]) for group in (samples, others))
    if celsius and other_celsius and celsius >= max(_HOT_CELSIUS, other_celsius + _HOTTER_CELSIUS):
        return "thermal_pressure"
    clock, other_clock = (_median([each.megahertz for each in group]) for group in (samples, others))
    return "clock_drop" if clock and other_clock and clock < _CLOCK_DROP * other_clock else None


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return percentile(known, 50) if known else None
