"""What a running model tries when its work drifts. Nothing is timed here: the live batches decide."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fatsimd import _native
from fatsimd.llm.graph.network import PlanSet
from fatsimd.llm.model import Model
from fatsimd.llm.tuning.demand import Demand, demands
from fatsimd.llm.tuning.tuner import stored_tuning, untuned
from fatsimd.tuning.profiles.drift import shape_drift
from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.profiles.recorder import Recorder
from fatsimd.tuning.profiles.replanner import Candidate, Replanner
from fatsimd.tuning.settings import Setting, Settings, Shape, settings_for, shape_of

_WORTH_A_TEST = 0.1  # of the time
# Values on either side of the library's own.
_KNOBS: dict[Shape, list[tuple[str, int]]] = {
    "vector": [("prefetch", 256), ("prefetch", 1280)],
    "few": [],
    "tile": [("tile", 288)],
}


def replanner(model: Model, recorder: Recorder, **options: Any) -> Replanner[PlanSet]:
    """For a batcher whose profiler feeds `recorder`. The options are Replanner's."""
    propose = functools.partial(_candidates, model)
    # No condition of a model bears on its plan.
    return Replanner(model._plan, recorder.profile, propose, distance=shape_drift, **options)


def _candidates(model: Model, profile: Profile) -> Iterator[Candidate]:
    """The smallest batches first, since their tests are over soonest."""
    for shape, demand in reversed(demands(profile).items()):
        if demand.share >= _WORTH_A_TEST:
            yield from _candidates_for(model, shape, demand)


def _candidates_for(model: Model, shape: Shape, demand: Demand) -> Iterator[Candidate]:
    network, threads = model._network, model._network.threads or _native.info()["threads"]

    def with_settings(plan: PlanSet, settings: Settings) -> PlanSet | None:
        if _changes(settings) == _changes(settings_for(plan.tuning, shape)):
            return None
        # Batches of a few rows must not follow a change that was only tested on prompts.
        tuning = {**plan.tuning, "few": settings_for(plan.tuning, "few"), shape: settings}
        return network.plan(plan.program.handle.max_rows, tuning)

    def concerns(kind: tuple[int, ...]) -> bool:
        return shape_of(kind[0]) == shape

    def replacing(name: str, settings: Settings) -> Candidate:
        return Candidate(f"{name} ({shape})", lambda plan: with_settings(plan, settings), concerns)

    def changing(name: str, field: str, values: Mapping[str, Any]) -> Candidate:
        def build(plan: PlanSet) -> PlanSet | None:
            settings = dict(settings_for(plan.tuning, shape))
            for site, value in values.items():
                settings[site] = replace(settings.get(site, Setting()), **{field: value})
            return with_settings(plan, settings)

        return Candidate(f"{name} ({shape})", build, concerns)

    defaults = settings_for(untuned(model), shape)
    yield replacing("the defaults", defaults)
    if _changes(tuned := settings_for(stored_tuning(model), shape)) != _changes(defaults):
        yield replacing("the stored tuning", tuned)
    yield changing("threads by measured cost", "threads", demand.threads_by_cost(network, threads))
    products = [site for site in demand.sites if site.startswith("matmul")]
    if threads > 1:
        yield changing("half the threads for products", "threads", dict.fromkeys(products, threads // 2))
    for field, value in _KNOBS[shape]:
        yield changing(f"{field} {value}", field, dict.fromkeys(products, value))


def _changes(settings: Settings) -> Settings:
    return {site: setting for site, setting in settings.items() if setting.changes}
