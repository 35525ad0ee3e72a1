"""What making one answer took, for its receipt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fatsimd.core.receipt import Spent, make_receipt, unknown

Report = dict[str, Any]  # of a run
_COUNTERS = {"calls", "nanoseconds"}


@dataclass
class Phase:
    """The tokens that were run, and the time of the batches that held them."""

    tokens: int = 0
    wall: float = 0.0
    cpu: float = 0.0

    def add(self, tokens: int, spent: Spent) -> None:
        self.tokens += tokens
        self.wall += spent.wall
        self.cpu += spent.cpu

    def describe(self) -> dict[str, Any]:
        speed = (
            {"tokens_per_second": self.tokens / self.wall}
            if self.tokens and self.wall
            else unknown("tokens_per_second", "no token was run")
        )
        return {"tokens": self.tokens, "wall_seconds": self.wall, "cpu_seconds": self.cpu, **speed}


@dataclass
class Usage:
    prompt: Phase = field(default_factory=Phase)
    generation: Phase = field(default_factory=Phase)
    cached_tokens: int = 0  # of the prompt
    guessed: int = 0
    guessed_right: int = 0
    batched_with: int = 0  # the most other answers in one of its batches
    kv_cache_bytes: int = 0
    # The runs' counters, which others share, when it began and when it ended. No `before` means zeros.
    before: Sequence[Report] = ()
    after: Sequence[Report] = ()
    replanning: dict[str, Any] | None = None  # as it stood at the end, if there is any

    def describe(self) -> dict[str, Any]:
        earlier = {_key(line): line for report in self.before for line in report["kernels"]}
        reports = [report | {"kernels": _since(earlier, report["kernels"])} for report in self.after]
        spent = Spent(self.prompt.wall + self.generation.wall, self.prompt.cpu + self.generation.cpu)
        return make_receipt(reports, spent) | {
            **({"replanning": self.replanning} if self.replanning else {}),
            "kv_cache_bytes": self.kv_cache_bytes,
            "batched_with": self.batched_with,
            "prompt": self.prompt.describe() | {"cached_tokens": self.cached_tokens},
            "generation": self.generation.describe()
            | {"guessed_tokens": self.guessed, "right_guesses": self.guessed_right},
        }


def summed(reports: Sequence[Report]) -> Report:
    """The reports of runs that took turns at one job, as one."""
    if len(reports) == 1:
        return reports[0]
    lines: dict[tuple[str, ...], Report] = {}
    for line in (line for report in reports for line in report["kernels"]):
        earlier = lines.get(_key(line), {})
        lines[_key(line)] = line | {
            name: line[name] + earlier.get(name, 0) for name in _COUNTERS & line.keys()
        }
    return max(reports, key=lambda report: report["batch"]) | {"kernels": list(lines.values())}


def _key(line: Report) -> tuple[str, ...]:
    return line["shape"], line["requested"], line["effective"], line["reason"]


def _since(earlier: dict[tuple[str, ...], Report], lines: list[Report]) -> list[Report]:
    counted = (
        line
        | {name: line[name] - earlier.get(_key(line), {}).get(name, 0) for name in _COUNTERS & line.keys()}
        for line in lines
    )
    return [line for line in counted if line["calls"] > 0]
