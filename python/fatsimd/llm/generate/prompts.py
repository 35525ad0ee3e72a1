"""A prompt's tokens, with where they came from, so that a receipt can vouch for them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fatsimd._errors import ArgumentError
from fatsimd.llm.tokenizer.tokenizer import Tokenizer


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


def digest_of(value: Any) -> str:
    """The SHA-256 of compact ASCII JSON."""
    return "sha256:" + hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()


def text_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    return Prompt(tokenizer.prompt_ids(text), "text", {"text": text})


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
    ids = tokenizer.chat_ids(messages, date=date, **variables)
    given = copy.deepcopy({"messages": [dict(message) for message in messages], "variables": dict(variables)})
    return Prompt(ids, "chat", given, tokenizer.template, str(date))
