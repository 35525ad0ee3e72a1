"""A checked request: its answers, ready for the engine, and how to write them out."""

import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from fatsimd.llm.generate.options import Options
from fatsimd.llm.generate.prompts import Prompt
from fatsimd.llm.generate.sequence import Delta, Sequence
from fatsimd.llm.tokenizer.tokenizer import Tokenizer
from fatsimd.server.errors import ApiError
from fatsimd.server.parameters import count, field
from fatsimd.server.served import Served
from fatsimd.server.wire import Json

_MOST_ANSWERS = 128  # of one request


class Writer(Protocol):
    """Makes one answer's entries for "choices", without their index. Only one of its methods is used."""

    def chunks(self, piece: Delta, is_last: bool) -> list[Json]: ...

    def whole(self) -> Json: ...


class Kind(NamedTuple):
    id_prefix: str
    whole: str
    chunk: str


@dataclass(frozen=True)
class Order:
    head: Json  # what the response, or each of its chunks, begins with
    answers: list[Sequence]  # by prompt, then by choice
    writers: list[Writer]
    streams: bool
    wants_usage: bool
    wants_receipt: bool

    def usage(self) -> Json:
        firsts = [answer for answer in self.answers if not answer.options.choice]
        prompt = sum(len(answer.prompt.ids) for answer in firsts)
        completion = sum(answer.generated for answer in self.answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(answer.usage.cached_tokens for answer in firsts)},
        }


def check_model(served: Served, name: str) -> None:
    if name != served.name:
        message = f"there is no model {name!r:.80}; this server has {served.name!r}"
        raise ApiError(message, "model", "model_not_found", 404)


def choices_of(served: Served, body: Json, prompts: int) -> int:
    most = min(_MOST_ANSWERS, served.settings.slots + served.settings.queue)
    choices = count(body, "n", 1, most) or 1
    if prompts * choices > most:
        message = f"the request asks for {prompts * choices} answers, and the most is {most}; split it"
        raise ApiError(message, "prompt")
    return choices


def make_order(
    served: Served,
    body: Json,
    kind: Kind,
    prompts: Collection[Prompt],
    options: Options,
    new_writer: Callable[[Sequence], Writer],
) -> Order:
    name = field(body, "model", str, served.name)
    if served.settings.name:
        check_model(served, name)
    streams, wants_receipt = field(body, "stream", bool, False), field(body, "receipt", bool, False)
    wants_usage = field(field(body, "stream_options", dict, {}), "include_usage", bool, False)
    if body.get("speculate") is None:
        options = replace(options, speculate=served.settings.speculate)
    choices, answers = choices_of(served, body, len(prompts)), []
    for prompt in prompts:
        fitted = replace(options, max_tokens=_limit(served, prompt, options.max_tokens))
        answers += [served.model.sequence(prompt, replace(fitted, choice=index)) for index in range(choices)]
    head = {
        "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
        "object": kind.chunk if streams else kind.whole,
        "created": int(time.time()),
        "model": served.name,
        "system_fingerprint": served.fingerprint,
    }
    return Order(head, answers, list(map(new_writer, answers)), streams, wants_usage, wants_receipt)


def _limit(served: Served, prompt: Prompt, max_tokens: int | None) -> int:
    """The server's context may be shorter than the model's. As an option, the cut gets into the receipt."""
    room = served.context - len(prompt.ids)
    if room < (max_tokens != 0):  # a harness would take the prompt's last entry for the answer's
        raise ApiError(
            f"this model's maximum context length is {served.context} tokens, "
            f"but the prompt has {len(prompt.ids)}, which leaves none for an answer; shorten it",
            "messages" if prompt.kind == "chat" else "prompt",
            "context_length_exceeded",
        )
    return room if max_tokens is None else min(max_tokens, room)


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """A model's vocabulary may be padded beyond its tokenizer's."""
    return tokenizer.bytes_of(token) if token < tokenizer.size else b""


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A part of a character is spelled out, so that such tokens differ."""
    data = token_bytes(tokenizer, token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
