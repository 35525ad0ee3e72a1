"""/v1/completions."""

from collections.abc import Iterable
from typing import Any

from fatsimd.llm.generate.prompts import Prompt, text_prompt
from fatsimd.llm.generate.sampler import LogProbability
from fatsimd.llm.generate.sequence import Delta, Sequence
from fatsimd.llm.tokenizer.tokenizer import Tokenizer
from fatsimd.server.errors import wrong
from fatsimd.server.order import Kind, Order, choices_of, make_order, token_text
from fatsimd.server.parameters import (
    MOST_ALTERNATIVES,
    check_names,
    count,
    field,
    options_of,
    response_schema,
)
from fatsimd.server.served import Served
from fatsimd.server.wire import Json

_KIND = Kind("cmpl", "text_completion", "text_completion")
_MAX_TOKENS = 16


def completion_order(served: Served, body: Json) -> Order:
    check_names(body, ("prompt", "echo", "logprobs"))
    tokenizer, echoes = served.model.tokenizer, field(body, "echo", bool, False)
    alternatives = None if body.get("logprobs") is False else count(body, "logprobs", 0, MOST_ALTERNATIVES)
    max_tokens = count(body, "max_tokens", 0, 2**63)
    options = options_of(
        body,
        max_tokens=_MAX_TOKENS if max_tokens is None else max_tokens,
        json_schema=response_schema(body),
        logprobs=alternatives,
        prompt_logprobs=alternatives if echoes else None,
    )
    given = _listed(body.get("prompt"))
    choices_of(served, body, len(given))  # before the work of tokenizing
    prompts = [text_prompt(tokenizer, each) if isinstance(each, str) else Prompt(each) for each in given]
    return make_order(served, body, _KIND, prompts, options, lambda it: _Writer(tokenizer, it, echoes))


def _listed(prompt: Any) -> list[Any]:
    match prompt:
        case str() | [int(), *_]:
            return [prompt]
        case [_, *_] if all(isinstance(each, str | list) for each in prompt):
            return list(prompt)
    raise wrong("prompt", prompt, "a string, a list of token ids, or a list of those")


class _Writer:
    def __init__(self, tokenizer: Tokenizer, answer: Sequence, echoes: bool) -> None:
        self._tokenizer, self._answer, self._echoes = tokenizer, answer, echoes
        self._decoder, self._offset = tokenizer.decoder(), 0
        self._has_begun = False

    def whole(self) -> Json:
        result = self._answer.result()
        return self.chunks(Delta(result.text, result.logprobs or []), True)[0]

    def chunks(self, piece: Delta, is_last: bool) -> list[Json]:
        answer, text, scored = self._answer, piece.text, piece.logprobs
        has_logprobs = answer.options.logprobs is not None
        # Harnesses take the last entry for the one token that they asked for, so it must be there.
        if is_last and self._echoes and answer.end_logprob:
            scored = [*scored, answer.end_logprob]
        prompt, offsets = answer.prompt, []
        is_first, self._has_begun = not self._has_begun, True
        if is_first and (self._echoes or has_logprobs):
            shown, starts = self._prompt_text(prompt)
            if self._echoes:
                text, offsets, scored = shown + text, starts, [*answer.prompt_logprobs, *scored]
        logprobs = None
        if has_logprobs:
            unscored = prompt.ids[:1] if offsets else []
            offsets += self._starts(entry.token for entry in scored[max(len(offsets) - 1, 0) :])
            logprobs = self._logprobs(unscored, scored, offsets)
        return [
            {"text": text, "logprobs": logprobs, "finish_reason": answer.finish_reason if is_last else None}
        ]

    def _prompt_text(self, prompt: Prompt) -> tuple[str, list[int]]:
        """With each token's offset in it. A given text lacks the BOS and the space that encoding adds."""
        tokenizer = self._tokenizer
        if prompt.kind == "text":
            text = prompt.given["text"]
        else:
            text = tokenizer.detokenize(id for id in prompt.ids if id < tokenizer.size)
        starts = self._starts(prompt.ids)
        added = self._offset + len(self._decoder.finish()) - len(text)
        self._offset = len(text)
        return text, [0, *(max(start - added, 0) for start in starts[1:])]

    def _starts(self, tokens: Iterable[int]) -> list[int]:
        starts = []
        for token in tokens:
            starts.append(self._offset)
            self._offset += len(self._decoder.push(token)) if token < self._tokenizer.size else 0
        return starts

    def _logprobs(self, unscored: list[int], scored: list[LogProbability], offsets: list[int]) -> Json:
        tokens, nothing = [*unscored, *(entry.token for entry in scored)], [None] * len(unscored)
        return {
            "tokens": [token_text(self._tokenizer, token) for token in tokens],
            "token_logprobs": [*nothing, *(entry.logprob for entry in scored)],
            "top_logprobs": [*nothing, *map(self._top, scored)],
            "text_offset": offsets,
        }

    def _top(self, entry: LogProbability) -> dict[str, float]:
        """It always has the token itself. Of two tokens with one text, the likelier stands."""
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            top.setdefault(token_text(self._tokenizer, token), logprob)
        return top
