"""What a batcher tells a profile."""

from fatsimd.llm.generate.sequence import Answer
from fatsimd.llm.graph.network import Network
from fatsimd.llm.tuning.demand import AXES
from fatsimd.tuning.profiles.files import subject_of
from fatsimd.tuning.profiles.profile import Sizes, bucket
from fatsimd.tuning.profiles.recorder import Recorder
from fatsimd.tuning.profiles.stopwatch import Stopwatch

_LEAST_DEPTH = 64  # below it, attention is all but free


def _rounded(sizes: Sizes) -> Sizes:
    rows, depth = sizes
    return bucket(rows), bucket(max(depth, _LEAST_DEPTH))


class Profiler:
    """Any number of batchers of one network may share it."""

    def __init__(self, name: str, network: Network, sampled: bool) -> None:
        self.recorder = Recorder(subject_of(name), AXES)
        # It takes a run, its rows and their depth.
        self.execute = Stopwatch(self.recorder, network.graph.operations, _rounded, sampled).execute

    def count(self, answer: Answer) -> None:
        """Once it is over."""
        usage, condition = answer.usage, self.recorder.condition
        condition("an answer finds a cached prefix", int(usage.cached_tokens > 0))
        condition("an answer shares a batch", int(usage.batched_with > 0))
        condition("a prompt's token is cached", usage.cached_tokens, len(answer.request.prompt.ids))
        condition("a guessed token is right", usage.guessed_right, usage.guessed)
