"""Records a profile of a scheduler's batches."""

import contextlib
from collections.abc import Iterator

from fatsimd._errors import ArgumentError
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.generate.runner import Runner
from fatsimd.llm.generate.sequence import Sequence
from fatsimd.llm.graph.network import Workspace
from fatsimd.llm.tuning.batch_stats import AXES
from fatsimd.tuning.profiles.cache import subject_of
from fatsimd.tuning.profiles.plan_profiler import PlanProfiler
from fatsimd.tuning.profiles.recorder import Recorder
from fatsimd.tuning.profiles.tables import Sizes, bucket

_MIN_DEPTH = 64  # smaller depths are counted as this: attention costs next to nothing there


def _rounded(sizes: Sizes) -> Sizes:
    rows, depth = sizes
    return bucket(rows), bucket(max(depth, _MIN_DEPTH))


class ProfilingRunner(Runner):
    """Any number of schedulers of one engine may share it."""

    def __init__(self, engine: Engine, sampled: bool) -> None:
        super().__init__(engine.plans)
        self.recorder = Recorder(subject_of(engine.checkpoint.name), AXES)
        self.profiler = PlanProfiler(self.recorder, engine.network.graph.operations, _rounded, sampled)

    def execute(self, workspace: Workspace, rows: int, depth: int, logit_rows: int) -> None:
        workspace.use(self.plans.for_rows(rows))
        self.profiler.execute(workspace.run, rows, depth)

    def on_finish(self, sequence: Sequence) -> None:
        usage, condition = sequence.usage, self.recorder.condition
        condition("an answer finds a cached prefix", int(usage.cached_tokens > 0))
        condition("an answer shares a batch", int(usage.batched_with > 0))
        condition("a prompt's token is cached", usage.cached_tokens, len(sequence.prompt.ids))
        condition("a guessed token is right", usage.accepted, usage.drafted)


@contextlib.contextmanager
def profiling(engine: Engine, sampled: bool = False) -> Iterator[Recorder]:
    """Records the engine's work that begins within the block."""
    if isinstance(plain := engine.runner, ProfilingRunner):
        raise ArgumentError("this model is already being profiled; leave that `with` block first")
    engine.runner = runner = ProfilingRunner(engine, sampled)
    try:
        yield runner.recorder
    finally:
        engine.runner = plain
