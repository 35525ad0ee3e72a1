"""From a row of logits to a token, and to log-probabilities.

The arithmetic is the library's, or single IEEE operations, so one seed gives one text everywhere. NumPy only
compares and selects.
"""

import math
import struct
from array import array
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fatsimd._errors import Error
from fatsimd.core.planner import WORD, Operation, Value, external, make_plan, scratch
from fatsimd.llm.generate.options import Options

_PARAMETERS = struct.Struct("=QIIIffI")  # the layout of fatsimd_sampling
_DAMAGED = "the model's logits are NaN, so its weights are damaged; convert or download it again"
_DAMAGED_CACHE = (
    "the logits are NaN, and the weights came from the packed cache, {}; run `fatsimd cache` to check it, "
    "and if it is sound, convert or download the model again"
)

Row = Any  # a buffer of one float32 for each token


class LogProbability(NamedTuple):
    """Natural logarithms of the model's own distribution, before any penalty, constraint or temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens with theirs, best first


class _RowPlan:
    """A plan that reduces one row of logits to one number."""

    def __init__(self, operations: list[Operation], kind: str, bindings: Mapping[Value, Any]) -> None:
        self._result: array[Any] = array(kind, [0])
        self._plan, self._logits = make_plan(operations, 1), operations[0].inputs[0]
        self._row: Row = None
        assert operations[-1].out
        self.run = self._plan.start(1, {operations[-1].out: self._result, **bindings})

    def __call__(self, row: Row) -> Any:
        if row is not self._row:
            self._row = None  # in case Ctrl-C comes between the next two lines
            self._plan.bind(self.run, self._logits, row)
            self._row = row
        self.run.execute(1)
        return self._result[0]


class Sampler:
    """It keeps no state of any sequence, so one serves a whole scheduler. For one thread at a time."""

    def __init__(self, vocabulary: int, packed_file: Path | None = None) -> None:
        """`packed_file` is the packed cache's, if the weights come from there. An error then names it."""
        self._damaged = _DAMAGED_CACHE.format(packed_file) if packed_file else _DAMAGED
        x, probabilities, width = external(vocabulary), scratch(vocabulary), {"width": vocabulary}
        self._parameters, parameters = bytearray(_PARAMETERS.size), external(_PARAMETERS.size // WORD)
        self._scale, scale = array("f", [1]), external(1)
        draw = [
            Operation("softmax", probabilities, (x, scale), width),
            Operation("sample", external(1), (probabilities, parameters), width),
        ]
        self._draw = _RowPlan(draw, "i", {parameters: self._parameters, scale: self._scale})
        self._argmax = _RowPlan([Operation("argmax", external(1), (x,), width)], "i", {})
        self._logsumexp = _RowPlan([Operation("logsumexp", external(1), (x,), width)], "f", {})
        self.runs = self._argmax.run, self._draw.run, self._logsumexp.run

    def sample(self, row: Row, options: Options, position: int) -> int:
        if options.temperature == 0 or options.top_p < 1e-30:
            token: int = self._argmax(row)
        else:
            self._scale[0] = min(max(1 / options.temperature, 1e-30), 1e30)
            filters = options.top_k, options.top_p, options.min_p
            _PARAMETERS.pack_into(self._parameters, 0, options.seed, options.choice, position, *filters, 0)
            token = self._draw(row)
        if math.isnan(row[token]):
            raise Error(self._damaged)
        return token

    def log_probability(self, row: Row, token: int, alternatives: int) -> LogProbability:
        total = self._logsumexp(row)
        if not math.isfinite(total):
            raise Error(self._damaged)
        top: list[int] = []
        if alternatives:
            top = [self._argmax(row)] if alternatives == 1 else _top(row, alternatives)
        return LogProbability(token, row[token] - total, tuple((id, row[id] - total) for id in top))


def _top(row: Row, count: int) -> list[int]:
    """The ids of the largest logits, largest first. Ties go to the lower id."""
    import numpy as np

    logits = np.frombuffer(row, np.float32)
    last = max(len(logits) - count, 0)
    ids = np.flatnonzero(logits >= np.partition(logits, last)[last])
    return [int(id) for id in ids[np.argsort(-logits[ids], kind="stable")[:count]]]


def apply_penalties(row: Row, options: Options, in_prompt: Iterable[int], counts: Mapping[int, int]) -> None:
    """Changes the row in place. `counts` says how often each token occurs in the output so far."""
    if (penalty := options.repetition_penalty) != 1:
        for token in counts.keys() | in_prompt:
            row[token] = row[token] / penalty if row[token] > 0 else row[token] * penalty
    if options.presence_penalty or options.frequency_penalty:
        for token, count in counts.items():
            row[token] -= options.presence_penalty + count * options.frequency_penalty
    for token, bias in (options.logit_bias or {}).items():
        row[token] += bias
