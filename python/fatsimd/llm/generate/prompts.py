"""A prompt's tokens, with where they came from, so that a receipt can vouch for them."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from fatsimd._errors import ArgumentError
from fatsimd.llm.chat.renderer import Fragments
from fatsimd.llm.tokenizer.tokenizer import Tokenizer

LONG_TEXT = 1 << 16  # characters; a longer prompt is counted before it is tokenized


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    kind: Literal["ids", "text", "chat"] = "ids"
    given: Mapping[str, Any] = field(default_factory=dict)  # the text, or the messages and the variables
    template: str | None = None
    date: str | None = None  # that the template was told

    def describe(self, in_full: bool) -> dict[str, Any]:
        """The receipt's "input"."""
        described = {"kind": self.kind, "digest": digest_of(self.ids)}
        if self.kind == "chat":
            described |= {"template_digest": digest_of(self.template), "date": str(self.date)}
        return {**described, "ids": self.ids, **self.given} if in_full else described


class LongPrompt(Prompt):
    """One that is only tokenized when its ids are read, so that it can be refused for less."""

    def __new__(cls, *_: Any, **fields: Any) -> Any:
        """`dataclasses.replace` passes all the fields by name, and gets a plain prompt."""
        return Prompt(**fields) if fields else super().__new__(cls)

    def __init__(
        self, blank: Prompt, tokenizer: Tokenizer, fragments: Fragments, tokenize: Callable[[], list[int]]
    ) -> None:
        """`blank` has all its fields but the ids."""
        vars(self).update({name: value for name, value in vars(blank).items() if name != "ids"})
        self._tokenizer, self._fragments, self._tokenize = tokenizer, fragments, tokenize

    def __eq__(self, other: object) -> bool:
        return replace(self) == other

    def __reduce__(self) -> tuple[Any, ...]:
        return Prompt, (self.ids, self.kind, self.given, self.template, self.date)

    @cached_property
    def ids(self) -> list[int]:
        return self._tokenize()

    def least_tokens(self, most: int) -> int:
        """A lower bound on its length, in time and memory that are bounded by `most`."""
        return len(self.ids) if "ids" in vars(self) else self._tokenizer.least_tokens(self._fragments, most)


def digest_of(value: Any) -> str:
    """The SHA-256 of compact ASCII JSON."""
    return "sha256:" + hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()


def text_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    blank = Prompt([], "text", {"text": text})
    return _with_ids(blank, tokenizer, [text], lambda: tokenizer.prompt_ids(text))


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    date: Any = None,
    variables: Mapping[str, Any] | None = None,
) -> Prompt:
    """`date` is by default today. `variables`, such as `tools`, go to the template."""
    import copy
    import datetime

    variables = {} if variables is None else variables
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise ArgumentError(f"the template's variables are {variables!r:.60}; give them by name, in a dict")
    if taken := variables.keys() & {"self", "messages", "date"}:
        raise ArgumentError(f"the template's variables may not have the name {min(taken)!r}")
    date = datetime.date.today() if date is None else date
    fragments = tokenizer.render_chat(messages, date, variables)
    given = copy.deepcopy({"messages": [dict(message) for message in messages], "variables": dict(variables)})
    blank = Prompt([], "chat", given, tokenizer.template, str(date))
    return _with_ids(blank, tokenizer, fragments, lambda: tokenizer.rendered_ids(fragments))


def _with_ids(
    blank: Prompt, tokenizer: Tokenizer, fragments: Fragments, tokenize: Callable[[], list[int]]
) -> Prompt:
    if sum(len(each) for each in fragments if isinstance(each, str)) > LONG_TEXT:
        return LongPrompt(blank, tokenizer, fragments, tokenize)
    return replace(blank, ids=tokenize())
