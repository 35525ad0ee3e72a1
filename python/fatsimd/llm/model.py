"""The model that users hold."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex

from fatsimd._errors import ArgumentError
from fatsimd.core.checks import whole
from fatsimd.core.machine import require_memory
from fatsimd.core.planner import WORD
from fatsimd.llm.files.checkpoint import Checkpoint
from fatsimd.llm.generate.options import Options, checked_options
from fatsimd.llm.generate.prefix_cache import common_length
from fatsimd.llm.generate.prompts import Prompt, chat_prompt, checked_ids, text_prompt
from fatsimd.llm.generate.results import Generation, Stream
from fatsimd.llm.generate.scheduler import Batcher
from fatsimd.llm.generate.sequence import Answer, Request
from fatsimd.llm.graph.network import Context, Network
from fatsimd.llm.tokenizer.load import tokenizer_of
from fatsimd.llm.tokenizer.tokenizer import Tokenizer
from fatsimd.llm.weights.identity import Identity
from fatsimd.tuning.settings import Tuning, choices_of

if TYPE_CHECKING:
    import datetime

    import numpy as np
    from numpy.typing import NDArray

    from fatsimd.llm.generate.scores import Score
    from fatsimd.llm.tuning.profiler import Profiler
    from fatsimd.tuning.profiles.recorder import Recorder

BATCH = 512
_SCORED_AT_ONCE = 16  # continuations

Text = str | Iterable[SupportsIndex]


class Model:
    """`fatsimd.load` makes one. Threads may share it: each call has a KV cache of its own."""

    def __init__(self, checkpoint: Checkpoint, network: Network, identity: Identity, tuning: Tuning) -> None:
        self._checkpoint, self._network, self._identity = checkpoint, network, identity
        self._plan = network.plan(min(BATCH, network.context), tuning)
        self._program = self._plan.program
        self._profiler: Profiler | None = None
        self._idle: list[Batcher] = []
        self._provenance: dict[str, Any] = {}  # further sections of the receipt

    def __repr__(self) -> str:
        return f"<fatsimd.Model {self._checkpoint.name} {'+'.join(self._identity.facts['formats'])}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A reference, not the weights: the receiver loads the same files, and checks their digest."""
        from fatsimd.llm.references import load_reference, reference_of

        return load_reference, (reference_of(self),)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer have together."""
        return self._network.context

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self._checkpoint)

    def tokenize(self, text: str) -> list[int]:
        """The ids of plain text: no BOS is added, and the spelling of a control token stays text."""
        return self.tokenizer.tokenize(text)

    def detokenize(self, ids: Iterable[SupportsIndex]) -> str:
        return self.tokenizer.detokenize(ids)

    def logits(self, ids: Iterable[SupportsIndex], batch: int | None = None) -> NDArray[np.float32]:
        """float32 [len(ids), vocabulary], from an empty context. `batch` changes speed, never a bit."""
        import numpy as np

        checked, most = self._checked_ids(ids), self._program.handle.max_rows
        step = most if batch is None else min(whole("batch", batch, 1), len(checked) or 1)
        shape = len(checked), self._network.logits.width
        require_memory(f"an array of {shape[0]} by {shape[1]} logits", WORD * shape[0] * shape[1])
        result = np.empty(shape, np.float32)
        program = (
            self._program if step <= most else self._network.program(step, choices_of(self._plan.tuning))
        )
        context = Context(self._network, program)
        for first in range(0, len(checked), step):
            context.feed_with_logits(checked[first : first + step], result[first:])
        return result

    def stream(
        self,
        prompt: Text | Prompt,
        max_tokens: int | None = 64,
        temperature: float = 0.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        **options: Any,
    ) -> Stream:
        """Like `generate`, but gives the text in pieces as it comes."""
        options |= {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": seed,
            "ignore_eos": ignore_eos,
        }
        return Stream(self._pieces(self._answer(prompt, checked_options(options))))

    def generate(
        self,
        prompt: Text | Prompt,
        max_tokens: int | None = 64,
        temperature: float = 0.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        **options: Any,
    ) -> Generation:
        """Continues plain text or a list of ids, until the end-of-text token, `max_tokens` or a full context.

        Temperature 0 is greedy. Otherwise one seed gives one text, on every CPU and thread count.
        The options are top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty,
        logit_bias, stop, json_schema, regex, logprobs, prompt_logprobs and choice; and, without any effect on
        the answer, speculate, cache_prompt and record_prompt.
        """
        return self.stream(prompt, max_tokens, temperature, seed, ignore_eos, **options).finish()

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_tokens: int | None = 64,
        temperature: float = 0.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        *,
        date: datetime.date | str | None = None,
        variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generation:
        """The assistant's next turn, after messages that each have a "role" and a "content"."""
        prompt = self.chat_prompt(messages, date=date, variables=variables)
        return self.generate(prompt, max_tokens, temperature, seed, ignore_eos, **options)

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        date: datetime.date | str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """For `stream` or `score`. The template is told `date`, by default today, and `variables`."""
        return chat_prompt(self.tokenizer, messages, date, variables)

    def score(self, prompt: Text | Prompt, continuations: Iterable[Text]) -> list[Score]:
        """The log-probability of each continuation. The prompt is run once, and they in batches.

        A text after a text is tokenized with it, and scored from the first token that the prompt alone lacks.
        """
        from fatsimd.llm.generate.scores import score_of

        if isinstance(continuations, str | bytes) or not isinstance(continuations, Iterable):
            raise ArgumentError(f"the continuations are {continuations!r:.60}; give a list of them")
        start, options = self._prompt(prompt), Options(max_tokens=0, prompt_logprobs=1)
        order: dict[Answer, int] = {}

        def answers() -> Iterator[Answer]:
            for index, text in enumerate(continuations):
                are_texts = isinstance(prompt, str) and isinstance(text, str)
                ids = self.tokenizer.prompt_ids(f"{prompt}{text}") if are_texts else []
                if not common_length(start.ids, ids):  # a first token has no probability
                    ids = start.ids + (
                        self.tokenize(text) if isinstance(text, str) else self._checked_ids(text)
                    )
                order[answer := self._answer(ids, options, common_length(start.ids, ids))] = index
                yield answer

        finished = self._batcher(_SCORED_AT_ONCE).finish(answers())
        scores = {order.pop(answer): score_of(answer) for answer in finished}
        return [scores[index] for index in range(len(scores))]

    @contextlib.contextmanager
    def profiling(self, *, sampled: bool = False) -> Iterator[Recorder]:
        """Records the generating and scoring that begins within it. The recorder's `profile()` has that."""
        from fatsimd.llm.tuning.profiler import Profiler

        if self._profiler:
            raise ArgumentError("this model is already being profiled; leave that `with` block first")
        self._profiler = Profiler(self._checkpoint.name, self._network, sampled)
        try:
            yield self._profiler.recorder
        finally:
            self._profiler = None

    def _batcher(self, slots: int, kept: int = 0, memory: int = 0) -> Batcher:
        batcher = Batcher(self._network, self._plan, slots, kept, memory)
        batcher.profiler = self._profiler
        return batcher

    def _answer(self, prompt: Text | Prompt, options: Options, scored_from: int = 1) -> Answer:
        """Checks a request, and makes it ready for a batcher."""
        checked = self._prompt(prompt)
        whole("a token id in logit_bias", max(options.logit_bias or [0]), 0, self._network.logits.width - 1)
        room = self.context - len(checked.ids)
        limit = room if options.max_tokens is None else min(options.max_tokens, room)
        # A result must not keep the weights alive.
        identity, provenance, reference = self._identity, self._provenance, self._checkpoint.reference

        def described() -> dict[str, Any]:
            return {"model": {"reference": reference, **identity.facts, **identity.digest}, **provenance}

        scored_from = len(checked.ids) if options.prompt_logprobs is None else scored_from
        return Answer(Request(checked, options, limit, scored_from, described), self.tokenizer)

    def _pieces(self, answer: Answer) -> Generator[str, None, Generation]:
        with self._borrow() as batcher:
            batcher.add(answer)
            while batcher.waiting or batcher.running:
                batcher.step()
                if text := answer.next_piece().text:
                    yield text
        return answer.result()

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[Batcher]:
        """One is kept between calls, with the last sequence: the next turn of a chat begins with that."""
        try:
            batcher = self._idle.pop()
        except IndexError:
            batcher = self._batcher(1)
        batcher.profiler = self._profiler
        try:
            yield batcher
        finally:
            batcher.clear()
            self._idle[:] = [batcher]

    def _checked_ids(self, ids: Iterable[SupportsIndex]) -> list[int]:
        return checked_ids(ids, self._network.logits.width, self.context)

    def _prompt(self, given: Text | Prompt) -> Prompt:
        given = text_prompt(self.tokenizer, given) if isinstance(given, str) else given
        if isinstance(given, Prompt):
            prompt = replace(given, ids=self._checked_ids(given.ids))
        else:
            prompt = Prompt(self._checked_ids(given))
        if not prompt.ids:
            raise ArgumentError("the prompt is empty; give at least one token")
        return prompt
