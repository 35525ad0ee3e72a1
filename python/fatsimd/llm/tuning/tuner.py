"""Tunes a model on this machine. What is stored takes effect at the next `load`."""

import functools
import os
from collections.abc import Callable
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from fatsimd.core.checks import real
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.tuning.batch_stats import batch_stats
from fatsimd.llm.tuning.workloads import workload
from fatsimd.tuning import first_use, store
from fatsimd.tuning.benchmarks import Harness
from fatsimd.tuning.profiles.cache import subject_of
from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.search import Outcome, Registry, search
from fatsimd.tuning.settings import Shape, Tuning, settings_for

BUDGET = 60.0  # seconds
# Each shape's share of the budget. Prompts come first: if theirs is too small to use, decoding inherits it.
_SHARES: dict[Shape, float] = {"tile": 0.7, "vector": 0.3}
_MIN_SHARE = 0.15  # for a shape that the profile has; less would not be enough for one A/B test


def checked_budget(budget: float) -> float:
    return real("the budget", budget, 0.01, 86_400)


def tune(
    engine: Engine,
    budget: float = BUDGET,
    *,
    profile: Profile | None = None,
    harness: Harness | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> dict[str, Any]:
    """Looks for settings that beat the current ones, for about `budget` seconds, and stores the result.

    With a `profile` the time goes to the batches and sites that it saw, and other shapes stay as they are.
    """
    seen = batch_stats(profile) if profile else {}
    weights = {shape: max(stats.share, _MIN_SHARE) for shape, stats in seen.items()} or _SHARES
    shares = {shape: weight / sum(weights.values()) for shape, weight in weights.items()}
    budget, harness = checked_budget(budget), harness or Harness()
    start, found = harness.timer(), look_up(engine)
    registry = Registry(functools.partial(store.ban, found.key))
    # What is stored replaces the check at first use, so it must start from that check's choices.
    baseline = stored_tuning(engine)
    outcomes: dict[Shape, Outcome] = {}
    for shape, end in zip(shares, accumulate(shares.values()), strict=True):
        outcomes[shape] = search(
            workload(engine.network, shape, seen.get(shape)),
            settings_for(baseline, shape),
            start + end * budget,
            registry,
            harness,
            lambda: progress(min((harness.timer() - start) / budget, 1)),
        )
    tuning = {**baseline, **{shape: outcome.settings for shape, outcome in outcomes.items()}}
    rejected = [row for outcome in outcomes.values() for row in outcome.rejected]
    searched = {shape for shape, outcome in outcomes.items() if outcome.seconds_needed is None}
    # The check's findings expire, so those that no search has confirmed must not be stored for good.
    flags = {f"{each}_unsearched": True for each in set(found.unsearched) - searched if baseline.get(each)}
    subject = subject_of(engine.checkpoint.name)
    return {
        "schema": 1,
        "key": str(found.key),
        "stored": store.save(found.key, subject, tuning, budget, rejected, **flags),
        "budget_seconds": budget,
        "spent_seconds": harness.timer() - start,
        "profile": {
            shape: {"share": stats.share, "rows": stats.rows, "depth": stats.depth}
            for shape, stats in seen.items()
        },
        "choices": store.describe(tuning),
        "gains": {shape: outcome.gain and asdict(outcome.gain) for shape, outcome in outcomes.items()},
        "budget_needed": {
            shape: outcome.seconds_needed and outcome.seconds_needed / shares[shape]
            for shape, outcome in outcomes.items()
        },
        "rejected": rejected,
        "sensors": {
            "clock_mhz": asdict(harness.clock_mhz()),
            "temperature_celsius": asdict(harness.temperature_celsius()),
        },
    }


def adopt(engine: Engine, tuning: Tuning) -> bool:
    """Stores settings without measuring them, to test `rollback`. Returns whether it could."""
    return store.save(look_up(engine).key, subject_of(engine.checkpoint.name), tuning, 0, [])


def rollback(model: str | os.PathLike[str] | None = None) -> str | None:
    """Undoes the latest tuning, or the latest of the named model, which is not opened.

    Returns the name that it was tuned under, or None if there is nothing to undo.
    """
    return store.roll_back(None if model is None else subject_of(model))


def stored_tuning(engine: Engine) -> Tuning:
    """What loading the model again would run."""
    found = look_up(engine)
    return found.over(untuned(engine)) if found.unsearched else found.tuning


def untuned(engine: Engine) -> Tuning:
    """The library's defaults, less the kernels that the check at first use found too slow."""
    operations = engine.network.graph.operations
    return first_use.check(operation.site for operation in operations).tuning(operations)


def look_up(engine: Engine) -> store.Lookup:
    return store.look_up(engine.network.graph.operations, engine.network.batch, engine.network.threads)
