"""Executes the batches that a scheduler has put together."""

from fatsimd.llm.generate.sequence import Sequence
from fatsimd.llm.graph.network import PlanSet, Workspace


class Runner:
    """This one only executes. Its subclasses in llm/tuning/ also profile, and try other plans."""

    def __init__(self, plans: PlanSet) -> None:
        self.plans = plans

    def execute(self, workspace: Workspace, rows: int, depth: int, logit_rows: int) -> None:
        """Runs the batch that the workspace holds. A row attends to `depth` positions, on average."""
        workspace.use(self.plans.for_rows(rows))
        if workspace.run.timings:  # left by a profiling runner
            workspace.run.profile(None)
        workspace.run.execute(rows)

    def on_finish(self, sequence: Sequence) -> None:
        """Called once for each sequence that has finished or failed."""
