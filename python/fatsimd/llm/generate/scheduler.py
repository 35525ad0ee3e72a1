"""Continuous batching: each step runs one batch with the next tokens of every answer that has a slot.

Nothing here can change an answer. A row's logits have the same bits whatever else is in its batch and however
its prefix got into the cache, so answers are freely mixed, resumed, set back and guessed ahead.
"""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from fatsimd._errors import Error, OutOfMemoryError
from fatsimd.core.receipt import Spent
from fatsimd.llm.generate.prefix_cache import Prefixes, common_length
from fatsimd.llm.generate.sampler import Sampler
from fatsimd.llm.generate.sequence import Answer
from fatsimd.llm.graph.network import Network, PlanSet, Workspace
from fatsimd.tuning.store import describe

if TYPE_CHECKING:
    from fatsimd.llm.tuning.profiler import Profiler
    from fatsimd.tuning.profiles.replanner import Replanner

_LOGIT_ROWS = 64  # held at once
_SHARED_ROWS = 128  # of prompts in a batch that others wait for
_GUESSING_ROWS = 8  # in a fuller batch a row costs too much to be spent on a guess
_WORTH_WAITING = 32  # tokens that another answer is about to put in the cache


class _Span(NamedTuple):
    """One answer's rows in a batch."""

    answer: Answer
    sequence: int
    tokens: list[int]
    guesses: int  # the last that many tokens
    wanted: int  # the last that many rows get logits
    is_prompt: bool


class Batcher:
    """For one thread at a time. `kept` finished sequences stay cached; `memory` bounds the cache's bytes."""

    def __init__(self, network: Network, plan: PlanSet, slots: int, kept: int = 0, memory: int = 0) -> None:
        self.slots, self.plan = slots, plan
        self.profiler: Profiler | None = None
        self.replanner: Replanner[PlanSet] | None = None
        self.waiting: deque[Answer] = deque()
        self.running: dict[Answer, int] = {}  # their sequences, oldest first
        self.timed = False  # whether receipts have each kernel's time
        self._workspace = Workspace(network, plan.program, network.cache(slots + kept))
        self._workspace.cache.limit(memory)
        self._prefixes = Prefixes(self._workspace.cache, slots + kept)
        self._vocabulary, self._sampler = network.logits.width, Sampler(network.logits.width)
        self._runs = self._workspace, *self._sampler.runs
        self._logits: list[memoryview] = []
        self._grow_logits(1)
        self._crowded = False  # an answer was set back for memory, so none starts until one ends

    @property
    def cache_bytes(self) -> int:
        return self._workspace.cache.nbytes

    def add(self, answer: Answer) -> None:
        self.waiting.append(answer)

    def remove(self, answer: Answer) -> None:
        """Frees its slot at once. What it has run stays cached."""
        if answer in self.running:
            self._prefixes.release(self.running.pop(answer))
            self._crowded = False
        elif answer in self.waiting:
            self.waiting.remove(answer)

    def clear(self) -> None:
        """Removes every answer, wherever an exception such as Ctrl-C has left a step."""
        self.waiting.clear()
        self.running.clear()
        self._prefixes.release_all()
        self._crowded = False

    def swap(self, plan: PlanSet) -> None:
        """The KV cache stays. So do the runs of the last plan, since a test takes turns between two."""
        if plan is not self.plan:
            self._workspace.keep_only((self.plan.program, self.plan.few, plan.program, plan.few))
            self.plan = plan

    def distrust_cache(self) -> None:
        """Empties the KV cache. Answers that are running will run their tokens again, and then go on."""
        for answer in reversed(list(self.running)):
            self.remove(answer)
            self.waiting.appendleft(answer)
        for sequence in range(len(self._prefixes.held)):
            self._prefixes.cut(sequence, 0)

    def step(self) -> list[Answer]:
        """Runs one batch, and returns the answers that got on. Those that are over have been removed."""
        start = Spent.now()
        ended = self._admit() if self.waiting else []
        spans = self._plan(ended)
        if spans:
            self._execute(spans)
        first, kept = 0, []
        for span in spans:
            kept.append(self._take(span, first))
            first += span.wanted
        spent = Spent.now().since(start)
        for span, tokens in zip(spans, kept, strict=True):
            usage = span.answer.usage
            usage.batched_with = max(usage.batched_with, len(spans) - 1)
            (usage.prompt if span.is_prompt else usage.generation).add(tokens, spent)
            if span.answer.is_over:
                self._close(span.answer)
        return ended + [span.answer for span in spans]

    def finish(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        """Runs answers, taking them as slots come free, and gives each once it is over."""
        rest = iter(answers)
        while True:
            self.waiting.extend(islice(rest, max(self.slots - len(self.running) - len(self.waiting), 0)))
            if not self.waiting and not self.running:
                return
            yield from [answer for answer in self.step() if answer.is_over]

    def _admit(self) -> list[Answer]:
        """Gives free slots to waiting answers, in order. Returns those that needed nothing run."""
        ended = []
        for answer in list(islice(self.waiting, 0 if self._crowded else self.slots - len(self.running))):
            reusable = answer.ids[: answer.wanted] if answer.request.options.cache_prompt else []
            length, source = self._prefixes.longest(reusable)
            coming = (common_length(other.request.prompt.ids, reusable) for other in self.running)
            if max(coming, default=0) >= length + _WORTH_WAITING:
                continue
            if not answer.usage.prompt.tokens:  # and not set back
                answer.usage.cached_tokens = length
            self._start_counting(answer)
            self.waiting.remove(answer)
            if answer.is_over:
                self._close(answer)
                ended.append(answer)
            else:
                self.running[answer] = self._prefixes.claim(source, length)
        return ended

    def _start_counting(self, answer: Answer) -> None:
        """An answer that was set back goes on counting, so its receipt has every kernel that served it."""
        if answer.usage.prompt.tokens:
            return
        if self.running or any(other.usage.prompt.tokens for other in self.waiting):
            answer.usage.before = [run.report() for run in self._runs]
        else:
            answer.usage.before = ()
            for run in self._runs:
                run.reset(self.timed)

    def _close(self, answer: Answer) -> None:
        answer.usage.after = [run.report() for run in self._runs]
        answer.usage.kv_cache_bytes = self.cache_bytes
        if self.profiler:
            self.profiler.count(answer)
        if self.replanner:
            choices = describe(self.replanner.plan.tuning)
            answer.usage.replanning = self.replanner.receipt() | {"choices": choices}
        self.remove(answer)

    def _plan(self, failed: list[Answer]) -> list[_Span]:
        """If the cache has no room for the batch, the youngest answer waits again, without its sequence."""
        while True:
            spans = self._spans()
            try:
                for span in spans:
                    self._prefixes.make_room(span.sequence, len(span.tokens))
                return spans
            except OutOfMemoryError as error:
                for span in spans:
                    self._prefixes.cut(span.sequence, len(self._prefixes.held[span.sequence]))
                youngest = next(reversed(self.running))
                if len(self.running) == 1:
                    youngest.error = error
                    self._close(youngest)
                    failed.append(youngest)
                else:
                    self.remove(youngest)
                    self.waiting.appendleft(youngest)
                    self._crowded = True

    def _spans(self) -> list[_Span]:
        """First a token of every answer that is generating, then as much of the prompts as fits."""
        held, spans, prompts = self._prefixes.held, [], []
        rows = self._workspace.batch
        most_guesses = min(_GUESSING_ROWS, rows) // (len(self.running) or 1) - 1
        for answer, sequence in self.running.items():
            if not answer.chosen or len(held[sequence]) + 1 < len(answer.ids):
                prompts.append((answer, sequence))
            elif rows:
                guesses = answer.guess(most_guesses)
                tokens = answer.ids[-1:] + guesses
                spans.append(_Span(answer, sequence, tokens, len(guesses), len(tokens), False))
                rows -= len(tokens)
        rows, logit_rows = min(rows, _SHARED_ROWS) if spans else rows, _LOGIT_ROWS
        for answer, sequence in prompts:
            start = len(held[sequence])
            end = min(answer.end, start + rows, answer.wanted + logit_rows)
            if end > start:
                wanted = max(end - answer.wanted, 0)
                spans.append(_Span(answer, sequence, answer.ids[start:end], 0, wanted, True))
                rows, logit_rows = rows - (end - start), logit_rows - wanted
        return spans

    def _execute(self, spans: list[_Span]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        wanted: list[int] = []
        for span in spans:
            start = len(self._prefixes.held[span.sequence])
            tokens += span.tokens
            positions += range(start, start + len(span.tokens))
            sequences += [span.sequence] * len(span.tokens)
            wanted += range(len(tokens) - span.wanted, len(tokens))
        if len(wanted) > len(self._logits):
            self._grow_logits(max(len(wanted), min(2 * len(self._logits), _LOGIT_ROWS)))
        self._workspace.fill(tokens, positions, sequences, wanted)
        self._run(len(tokens), sum(positions) // len(tokens) + 1, len(wanted))

    def _run(self, rows: int, depth: int, wanted: int) -> None:
        """`depth` is how many positions a row attends to, on average."""
        if self.replanner:
            # Batches of one kind cost about the same: a prompt's rows within 8, a depth within 64.
            self.swap(self.replanner.begin((rows if rows <= 32 else rows | 7, wanted, depth // 64)))
        try:
            self._workspace.use(self.plan.program_for(rows))
        except OutOfMemoryError as error:
            if not self.replanner or self.plan is self.replanner.plan:
                raise
            self.replanner.abandon(error)
            self.swap(self.replanner.plan)
            self._workspace.use(self.plan.program_for(rows))
        run = self._workspace.run
        if self.profiler:
            self.profiler.execute(run, rows, depth)
        else:
            if run.timings:
                run.profile(None)
            run.execute(rows)
        if self.replanner:
            self.replanner.end()

    def _grow_logits(self, rows: int) -> None:
        width = self._vocabulary
        buffer = memoryview(array("f", [0]) * (rows * width))
        self._logits = []  # or Ctrl-C here would leave rows that are no longer written
        self._workspace.write_logits_to(buffer)
        self._logits = [buffer[row * width : (row + 1) * width] for row in range(rows)]

    def _take(self, span: _Span, first: int) -> int:
        """Hands an answer its logits, up to the first wrong guess. Returns how many of its rows hold."""
        answer, held = span.answer, self._prefixes.held[span.sequence]
        kept = len(span.tokens) - span.wanted
        try:
            for row in self._logits[first : first + span.wanted]:
                kept += 1
                token = answer.take(row, self._sampler)
                if kept == len(span.tokens) or token != span.tokens[kept] or answer.is_over:
                    break
        except Error as error:
            answer.error = error
        held += span.tokens[:kept]
        if kept < len(span.tokens):
            self._prefixes.cut(span.sequence, len(held))
        if span.guesses:
            answer.usage.guessed += span.guesses
            answer.usage.guessed_right += kept - 1
        return kept
