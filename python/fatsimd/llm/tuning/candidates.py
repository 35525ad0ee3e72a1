"""Re-planning a running model: the candidates that it tests on its live batches when its work drifts."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fatsimd import _native
from fatsimd._errors import OutOfMemoryError
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.generate.sequence import Sequence
from fatsimd.llm.graph.network import PlanSet, Workspace
from fatsimd.llm.tuning.batch_stats import BatchStats, batch_stats
from fatsimd.llm.tuning.profiler import ProfilingRunner
from fatsimd.llm.tuning.tuner import stored_tuning, untuned
from fatsimd.tuning.profiles.profile import Profile
from fatsimd.tuning.profiles.replanner import Candidate, Replanner, shape_drift
from fatsimd.tuning.settings import Settings, Shape, only_changes, settings_for, shape_of, with_changes
from fatsimd.tuning.store import describe

_MIN_SHARE = 0.1  # of the time, for a shape to get candidates
# For each shape, the fields of a product's setting and the values to try.
_PARAMETERS: dict[Shape, list[tuple[str, int]]] = {
    "vector": [("prefetch", 256), ("prefetch", 1280)],
    "few": [],
    "tile": [("tile", 288)],
}


class ReplanningRunner(ProfilingRunner):
    """Tests other plans on the batches of one scheduler. `plans` are those that ran the latest batch."""

    def __init__(self, engine: Engine, **options: Any) -> None:
        """The options are Replanner's."""
        super().__init__(engine, sampled=True)
        propose = functools.partial(_candidates, engine)
        # Only the batches' sizes count as drift: a model's conditions, such as cache hits, affect no plan.
        self.replanner: Replanner[PlanSet] = Replanner(
            engine.plans, self.recorder.profile, propose, distance=shape_drift, **options
        )

    def execute(self, workspace: Workspace, rows: int, depth: int, logit_rows: int) -> None:
        # Batches of one kind cost about the same: a prompt's rows within 8, a depth within 64.
        plans = self.replanner.begin((rows if rows <= 32 else rows | 7, logit_rows, depth // 64))
        try:
            self._use(workspace, plans, rows)
        except OutOfMemoryError as error:
            if plans is self.replanner.plan:
                raise
            self.replanner.abandon(error)
            self._use(workspace, self.replanner.plan, rows)
        self.profiler.execute(workspace.run, rows, depth)
        self.replanner.end()

    def on_finish(self, sequence: Sequence) -> None:
        super().on_finish(sequence)
        choices = describe(self.replanner.plan.tuning)
        sequence.usage.replanning = self.replanner.receipt() | {"choices": choices}

    def _use(self, workspace: Workspace, plans: PlanSet, rows: int) -> None:
        if plans is not self.plans:
            # The runs of the previous plans stay, since a test alternates between two.
            workspace.keep_only((self.plans.main, self.plans.few, plans.main, plans.few))
            self.plans = plans
        workspace.use(plans.for_rows(rows))


def _candidates(engine: Engine, profile: Profile) -> Iterator[Candidate]:
    """The smallest batches first, since their tests are over soonest."""
    for shape, stats in reversed(batch_stats(profile).items()):
        if stats.share >= _MIN_SHARE:
            yield from _candidates_for(engine, shape, stats)


def _candidates_for(engine: Engine, shape: Shape, stats: BatchStats) -> Iterator[Candidate]:
    network, threads = engine.network, engine.network.threads or _native.info()["threads"]

    def candidate(name: str, change: Callable[[Settings], Settings]) -> Candidate:
        def build(plans: PlanSet) -> PlanSet | None:
            current = settings_for(plans.tuning, shape)
            if only_changes(changed := change(current)) == only_changes(current):
                return None
            # Batches of a few rows must not follow a change that was only tested on prompts.
            return network.plans({**plans.tuning, "few": settings_for(plans.tuning, "few"), shape: changed})

        return Candidate(f"{name} ({shape})", build, lambda kind: shape_of(kind[0]) == shape)

    def changing(name: str, field: str, values: Mapping[str, Any]) -> Candidate:
        return candidate(name, lambda settings: with_changes(settings, field, values))

    defaults = settings_for(untuned(engine), shape)
    yield candidate("the defaults", lambda _: defaults)
    if only_changes(tuned := settings_for(stored_tuning(engine), shape)) != only_changes(defaults):
        yield candidate("the stored tuning", lambda _: tuned)
    yield changing("threads by measured cost", "threads", stats.threads_by_cost(network, threads))
    products = [site for site in stats.sites if site.startswith("matmul")]
    if threads > 1:
        yield changing("half the threads for products", "threads", dict.fromkeys(products, threads // 2))
    for field, value in _PARAMETERS[shape]:
        yield changing(f"{field} {value}", field, dict.fromkeys(products, value))
