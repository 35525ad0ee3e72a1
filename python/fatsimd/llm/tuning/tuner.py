"""Tunes a model on this machine. What is stored takes effect at the next `load`."""

import functools
import os
from collections.abc import Callable
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from fatsimd.core.checks import real
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.tuning.demand import demands
from fatsimd.llm.tuning.workloads import workload
from fatsimd.tuning import first_use, store
from fatsimd.tuning.ab_timer import Instruments
from fatsimd.tuning.profiles.files import subject_of
from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.search import Kernels, Outcome, search
from fatsimd.tuning.settings import Shape, Tuning, settings_for

BUDGET = 60.0  # seconds
# Each shape's share of the budget. Prompts go first, so that if it is too small for them, it is not lost.
_SHARES: dict[Shape, float] = {"tile": 0.7, "vector": 0.3}
_LEAST_SHARE = 0.15  # for a shape that was seen at all; less would not pay for one comparison


def checked_budget(budget: float) -> float:
    return real("the budget", budget, 0.01, 86_400)


def tune(
    engine: Engine,
    budget: float = BUDGET,
    *,
    profile: Profile | None = None,
    instruments: Instruments | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> dict[str, Any]:
    """Looks for settings that beat those in force, for about `budget` seconds, and stores the result.

    With a `profile` the time goes to the batches and sites that it saw, and other shapes stay as they are.
    """
    seen = demands(profile) if profile else {}
    weights = {shape: max(demand.share, _LEAST_SHARE) for shape, demand in seen.items()} or _SHARES
    shares = {shape: weight / sum(weights.values()) for shape, weight in weights.items()}
    budget, meter = checked_budget(budget), instruments or Instruments()
    start, found = meter.timer(), _look_up(engine)
    kernels = Kernels(functools.partial(store.ban, found.key))
    # What is stored replaces the check at first use, so it must start from that check's choices.
    incumbent = stored_tuning(engine)
    outcomes: dict[Shape, Outcome] = {}
    for shape, end in zip(shares, accumulate(shares.values()), strict=True):
        outcomes[shape] = search(
            workload(engine.network, shape, seen.get(shape)),
            settings_for(incumbent, shape),
            start + end * budget,
            kernels,
            meter,
            lambda: progress(min((meter.timer() - start) / budget, 1)),
        )
    tuning = {**incumbent, **{shape: outcome.settings for shape, outcome in outcomes.items()}}
    rejected = [row for outcome in outcomes.values() for row in outcome.rejected]
    return {
        "schema": 1,
        "key": str(found.key),
        "stored": store.save(found.key, subject_of(engine.checkpoint.name), tuning, budget, rejected),
        "budget_seconds": budget,
        "spent_seconds": meter.timer() - start,
        "profile": {
            shape: {"share": demand.share, "rows": demand.rows, "depth": demand.depth}
            for shape, demand in seen.items()
        },
        "choices": store.describe(tuning),
        "gains": {shape: outcome.gain and asdict(outcome.gain) for shape, outcome in outcomes.items()},
        "budget_needed": {
            shape: outcome.seconds_needed and outcome.seconds_needed / shares[shape]
            for shape, outcome in outcomes.items()
        },
        "rejected": rejected,
        "sensors": {
            "clock_mhz": asdict(meter.clock_mhz()),
            "temperature_celsius": asdict(meter.temperature_celsius()),
        },
    }


def adopt(engine: Engine, tuning: Tuning) -> bool:
    """Stores settings without measuring them, as a drill of `rollback` needs. Returns whether it could."""
    return store.save(_look_up(engine).key, subject_of(engine.checkpoint.name), tuning, 0, [])


def in_force(engine: Engine) -> dict[str, Any]:
    """The "tuning" section of the receipt, as loading the model again would make it."""
    return _look_up(engine).receipt


def rollback(model: str | os.PathLike[str] | None = None) -> str | None:
    """Undoes the latest tuning, or the latest of the named model, which is not opened.

    Returns the name that it was tuned under, or None if there is nothing to undo.
    """
    return store.roll_back(None if model is None else subject_of(model))


def stored_tuning(engine: Engine) -> Tuning:
    """What loading the model again would run."""
    found = _look_up(engine)
    return found.tuning if found.receipt["status"] == "hit" else untuned(engine)


def untuned(engine: Engine) -> Tuning:
    operations = engine.network.graph.operations
    return first_use.check(operation.site for operation in operations).tuning(operations)


def _look_up(engine: Engine) -> store.Found:
    return store.look_up(engine.network.graph.operations, engine.network.batch, engine.network.threads)
