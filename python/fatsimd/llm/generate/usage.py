"""The tokens, time and kernels that one sequence took, for its receipt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fatsimd.core.receipt import Elapsed, make_receipt, unknown
from fatsimd.llm.graph.reports import Snapshot, since


@dataclass
class Phase:
    """The tokens that were run, and the time of the batches that held them."""

    tokens: int = 0
    wall: float = 0.0
    cpu: float = 0.0

    def add(self, tokens: int, elapsed: Elapsed) -> None:
        self.tokens += tokens
        self.wall += elapsed.wall
        self.cpu += elapsed.cpu

    def describe(self) -> dict[str, Any]:
        speed = (
            {"tokens_per_second": self.tokens / self.wall}
            if self.tokens and self.wall
            else unknown("tokens_per_second", "no token was run")
        )
        return {"tokens": self.tokens, "wall_seconds": self.wall, "cpu_seconds": self.cpu, **speed}


@dataclass
class Usage:
    prefill: Phase = field(default_factory=Phase)
    decode: Phase = field(default_factory=Phase)
    cached_tokens: int = 0  # of the prompt
    drafted: int = 0  # tokens
    accepted: int = 0  # of those
    batched_with: int = 0  # the most other sequences in one of its batches
    kv_cache_bytes: int = 0
    # The kernels' counters, which all sequences share, at its start and its end. No `before` means zeros.
    before: Sequence[Snapshot] = ()
    after: Sequence[Snapshot] = ()
    replanning: dict[str, Any] | None = None  # the receipt's section, if a re-planning runner has left one

    def describe(self) -> dict[str, Any]:
        reports = since((read() for read in self.before), (read() for read in self.after))
        elapsed = Elapsed(self.prefill.wall + self.decode.wall, self.prefill.cpu + self.decode.cpu)
        drafts = {"guessed_tokens": self.drafted, "right_guesses": self.accepted}
        return make_receipt(reports, elapsed) | {
            **({"replanning": self.replanning} if self.replanning else {}),
            "kv_cache_bytes": self.kv_cache_bytes,
            "batched_with": self.batched_with,
            "prompt": self.prefill.describe() | {"cached_tokens": self.cached_tokens},
            "generation": self.decode.describe() | drafts,
        }
