"""One answer in the making. It is a function of its prompt, its options and the logits that it is given, so
it cannot tell how those were batched, cached or guessed."""

from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fatsimd._errors import Error, StoppedError
from fatsimd.llm.generate.detokenizer import Pieces
from fatsimd.llm.generate.options import Options
from fatsimd.llm.generate.prompt_lookup import Drafts
from fatsimd.llm.generate.prompts import Prompt
from fatsimd.llm.generate.results import Generation, output_digest
from fatsimd.llm.generate.sampler import LogProbability, Row, Sampler, adjust, adjusts
from fatsimd.llm.generate.usage import Usage
from fatsimd.llm.tokenizer.tokenizer import Tokenizer


class Piece(NamedTuple):
    text: str
    logprobs: list[LogProbability]  # of the tokens that begin in it, if they were asked for


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    options: Options
    limit: int  # max_tokens, cut to the context
    scored_from: int  # the first token of the prompt that gets a log-probability; its length for none
    described: Callable[[], dict[str, Any]] = field(repr=False)  # the model's part of the receipt


class Answer:
    """Any thread may make one; then it belongs to the thread of the batcher that it is added to."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        options = request.options
        self.request, self.usage = request, Usage()
        self.ids = list(request.prompt.ids)  # and then the answer's
        self.chosen = 0  # tokens, with the one that ended the answer
        self.prompt_logprobs: list[LogProbability] = []
        self.end_logprob: LogProbability | None = None  # of the end-of-text token
        self.finish_reason: Literal["stop", "length"] | None = None
        self.error: Error | None = None
        self._logprobs: list[LogProbability] = []
        self._pieces, self._texts = Pieces(tokenizer, options.stop), list[str]()
        self._texts_taken = self._tokens_taken = 0
        self._stop_ids = frozenset() if options.ignore_eos else tokenizer.stop_ids
        self._drafts = Drafts(self.ids) if options.speculate else None
        self._constraint = None
        if options.json_schema is not None or options.regex is not None:
            from fatsimd.llm.generate.constraints import Constraint

            self._constraint = Constraint(options, tokenizer)
        self._adjusts, self._adjusted = adjusts(options), array("f")
        self._in_prompt, self._counts = set(self.ids if self._adjusts else ()), Counter[int]()
        self._finish_if_full()

    @property
    def is_over(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def wanted(self) -> int:
        """The position whose logits it needs next."""
        return self.request.scored_from + len(self.prompt_logprobs) + self.chosen - 1

    @property
    def end(self) -> int:
        """How many of `ids` must be run to give all the logits that it can use now."""
        return len(self.ids) - (not self.request.limit)

    def guess(self, most: int) -> list[int]:
        """Tokens that may follow `ids`."""
        most = min(most, self.request.limit - self.chosen - 1)
        if not self._drafts or most <= 0:
            return []
        forced = self._constraint.forced()[:most] if self._constraint else []
        return forced or self._drafts.guess(most)

    def take(self, row: Row, sampler: Sampler) -> int:
        """Takes the logits at `wanted`, and returns the token that follows there."""
        position, options = self.wanted + 1, self.request.options
        if position < len(self.ids):
            token = self.ids[position]
            self.prompt_logprobs.append(sampler.log_probability(row, token, options.prompt_logprobs or 0))
            self._finish_if_full()
            return token
        token = sampler.choose(self._shaped(row), options, position)
        self.chosen += 1
        logprob = None if options.logprobs is None else sampler.log_probability(row, token, options.logprobs)
        if token in self._stop_ids:
            self.end_logprob = logprob
            self._finish("stop")
            return token
        self.ids.append(token)
        if logprob:
            self._logprobs.append(logprob)
        if self._adjusts:
            self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)
        self._texts.append(self._pieces.push(token))
        if self._pieces.stopped:
            self._finish("stop")
        else:
            self._finish_if_full()
        return token

    def next_piece(self) -> Piece:
        """What has become safe to show since the last call."""
        text, self._texts_taken = "".join(self._texts[self._texts_taken :]), len(self._texts)
        first, self._tokens_taken = self._tokens_taken, self._pieces.tokens_shown
        return Piece(text, self._logprobs[first : self._tokens_taken])

    def result(self) -> Generation:
        if self.error:
            raise self.error
        if not self.finish_reason:
            raise StoppedError("the answer was stopped before its end")
        request, usage, reason, shown = (
            self.request,
            self.usage,
            self.finish_reason,
            self._pieces.tokens_shown,
        )
        options, tokens = request.options, self.ids[len(request.prompt.ids) :][:shown]
        logprobs = None if options.logprobs is None else self._logprobs[:shown]
        scored = None if options.prompt_logprobs is None else self.prompt_logprobs

        def measured() -> dict[str, Any]:
            return usage.describe() | {
                "sampling": options.deciding(),
                "input": request.prompt.describe(options.record_prompt),
                "output": {
                    "tokens": len(tokens),
                    "finish_reason": reason,
                    "digest": output_digest(tokens, logprobs, scored),
                },
            }

        return Generation("".join(self._texts), tokens, reason, logprobs, scored, measured, request.described)

    def _shaped(self, row: Row) -> Row:
        """The row itself stays as it is, for log-probabilities."""
        if not self._adjusts and not self._constraint:
            return row
        self._adjusted = self._adjusted or array("f", bytes(row))
        memoryview(self._adjusted)[:] = row
        if self._adjusts:
            adjust(self._adjusted, self.request.options, self._in_prompt, self._counts)
        if self._constraint:
            self._constraint.mask(self._adjusted)
        return self._adjusted

    def _finish_if_full(self) -> None:
        if self.wanted + 1 < len(self.ids):
            return
        if self._constraint and self._constraint.is_complete:
            self._finish("stop")
        elif self.chosen == self.request.limit:
            self._finish("length")

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self._texts.append(self._pieces.finish())
        self.finish_reason = reason
