"""Turns the library's counters of a stream into a profile, whenever one is asked for."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fatsimd._native import streams
from fatsimd.dsp.backends.steps import Step
from fatsimd.dsp.driver.executables import Executable
from fatsimd.dsp.driver.explanation import label
from fatsimd.dsp.passes.guided import line_of
from fatsimd.dsp.passes.options import cost
from fatsimd.dsp.profiling.advice import AT, CONTROL, SIDES
from fatsimd.tuning.profiles.profile import Span, bucket
from fatsimd.tuning.profiles.recorder import Recorder

# One span in this many has its steps timed. Primes fall in with no rhythm of the blocks.
FULL, SAMPLED = 61, 509


@dataclass
class Account:
    """A plan at work, with the counts that have been recorded already."""

    plan: Executable
    native: streams.Stream
    trace: NDArray[np.uint64] | None = None
    traced: int = 0
    recorded: dict[Any, int] = field(default_factory=dict)


def _sites(plan: Executable, steps: list[Step], number: int, task: int) -> dict[str, float]:
    """Each site's share of a step. A fused loop's time is parted among its lines, as their costs are."""
    step = steps[number]
    loop = next(each.loop for each in (*steps[number:], *steps[::-1]) if each.loop)  # that it serves
    kernel = CONTROL if not task else label(plan, step).partition(" (")[0]
    costs = Counter[str]()
    for node in (plan.schedule.graph.nodes[index] for index in loop.nodes):
        costs[kernel + AT + line_of(node)] += 1 + round(100 * cost(node))
    return {site: each / costs.total() for site, each in costs.items()}


def record(account: Account, recorder: Recorder) -> int:
    """Adds what is new, and returns the number of its blocks."""

    def new(key: Any, total: int) -> int:
        before, account.recorded[key] = account.recorded.get(key, 0), total
        return total - before

    def new_cost(key: Any, calls: int, nanoseconds: int) -> tuple[int, int]:
        """Calls wait until one of them has been timed, since a profile has no row without a time."""
        timed = calls > account.recorded.get((key, 0), 0) and nanoseconds > account.recorded.get((key, 1), 0)
        return (new((key, 0), calls), new((key, 1), nanoseconds)) if timed else (0, 0)

    plan, report = account.plan, account.native.report()
    if not (blocks := new("blocks", sum(row["calls"] for row in report["blocks"]))):
        return 0
    for row in report["blocks"]:
        size = (bucket(row["frames"]),)
        recorder.shape(size, *new_cost(size, row["calls"], row["nanoseconds"]))
    usual = bucket(max(report["blocks"], key=lambda row: row["nanoseconds"])["frames"])
    rows, tracks = enumerate(report["steps"]), [Span("block", 0, 0, 0)]
    for task, steps in enumerate(plan.image.steps):
        for number, (key, row) in enumerate(itertools.islice(rows, len(steps))):
            sites = _sites(plan, steps, number, task)
            tracks.append(Span(max(sites, key=sites.__getitem__), task + 1, 0, 0))
            if "tested" in row and (loop := steps[number].loop):
                name, tested = plan.schedule.graph.nodes[loop.nodes[0]].attr, new(key, row["tested"])
                for side, word in (True, "held"), (False, "failed"):
                    held = min(new((key, word), row[word]), tested)  # the stream may be running
                    recorder.condition(name + SIDES[side], held, tested)
            calls, time = new_cost(key, sum(each["calls"] for each in row["kernels"]), row["nanoseconds"])
            for site, share in sites.items():
                recorder.operation(site, usual, calls, round(time * share))
    if account.trace is not None:
        spans = list(itertools.takewhile(lambda row: row[1], account.trace[account.traced :].tolist()))
        recorder.spans(tracks[what]._replace(start=at, nanoseconds=time) for what, at, time in spans)
        account.traced += len(spans)
    return blocks
