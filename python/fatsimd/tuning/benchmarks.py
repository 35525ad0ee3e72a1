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
class Benchmark:
    run: Callable[[], None]
    result: Any  # the buffer of float32 that `run` writes
    prepare: Callable[[], None] = lambda: None  # before each run, and not timed


class SustainedSample(NamedTuple):
    """Runs of one benchmark without a break, and the sensors' readings at their end."""

    seconds: float  # of one run
    cores: float  # that the process got, on average
    megahertz: float | None
    celsius: float | None


@dataclass(frozen=True)
class Harness:
    """Times benchmarks. Its fields are all that it reads of the machine, so that a test can simulate one."""

    timer: Callable[[], float] = time.perf_counter
    cpu_timer: Callable[[], float] = time.process_time
    clock_mhz: Callable[[], Reading] = clock_mhz
    temperature_celsius: Callable[[], Reading] = temperature_celsius

    def compare_runs(self, pair: Sequence[Benchmark], allowance: float, deadline: float) -> Result | None:
        """An A/B test of a baseline and a candidate, on single runs. It overruns its `allowance` of seconds
        only to reach the first look. None if even that could not be reached by the `deadline`."""
        test, start = ABTest(Criteria(MIN_PAIRS, MAX_PAIRS, may_win_early=True)), self.timer()

        def is_out_of_time() -> bool:
            elapsed = self.timer() - start
            end_of_next_pair = start + elapsed + elapsed / test.pairs
            return end_of_next_pair > deadline or (test.pairs >= MIN_PAIRS and elapsed > allowance)

        return test.run(lambda: self._time(pair[0]), lambda: self._time(pair[1]), is_out_of_time)

    def compare_sustained(
        self, pair: Sequence[Benchmark], criteria: Criteria, seconds: float
    ) -> tuple[Result, list[SustainedSample], list[SustainedSample]]:
        """An A/B test that spends `seconds` on samples long enough for heat or a lowered clock to show.
        Also returns the baseline's samples and the candidate's."""
        samples: tuple[list[SustainedSample], list[SustainedSample]] = [], []

        def sample(index: int) -> float:
            samples[index].append(self.sustained_sample(pair[index], seconds / (2 * criteria.max_pairs)))
            return samples[index][-1].seconds

        result = ABTest(criteria).run(lambda: sample(0), lambda: sample(1))
        assert result  # it has no deadline
        return result, *samples

    def sustained_sample(self, benchmark: Benchmark, seconds: float) -> SustainedSample:
        """At least one run. Only the later half counts: by then clocks and caches have settled."""
        start, cpu_start = self.timer(), self.cpu_timer()
        runs = [self._time(benchmark)]
        while (elapsed := self.timer() - start) + runs[-1] < seconds:
            runs.append(self._time(benchmark))
        cores, settled = (self.cpu_timer() - cpu_start) / max(elapsed, 1e-9), runs[len(runs) // 2 :]
        readings = self.clock_mhz().value, self.temperature_celsius().value
        return SustainedSample(sum(settled) / len(settled), cores, *readings)

    def _time(self, benchmark: Benchmark) -> float:
        benchmark.prepare()
        start = self.timer()
        benchmark.run()
        return max(self.timer() - start, 1e-9)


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
