"""What chat and text completions share: several choices, the fields around them, and the counts of tokens."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from fatsimd.llm.generate.options import Options
from fatsimd.llm.generate.prompts import Prompt
from fatsimd.llm.generate.sequence import Delta, Sequence
from fatsimd.llm.tokenizer.tokenizer import Tokenizer
from fatsimd.server.http.wire import ApiError, Json, encoded, event
from fatsimd.server.inference.engine_thread import Update
from fatsimd.server.inference.served_model import ServedModel
from fatsimd.server.openai.parameters import field, integer_field

_MOST_SEQUENCES = 128  # of one request


class ChoiceWriter(Protocol):
    """Makes one sequence's entries for "choices", without their index: either as `chunks`, or `whole`."""

    def chunks(self, delta: Delta, is_last: bool) -> list[Json]: ...

    def whole(self) -> Json: ...


class ObjectNames(NamedTuple):
    """How an endpoint's responses identify themselves."""

    id_prefix: str
    whole: str
    chunk: str


class CompletionRequest:
    """The ApiRequest of both endpoints. Its sequences are ordered by prompt, and then by choice."""

    def __init__(
        self,
        served: ServedModel,
        body: Json,
        names: ObjectNames,
        prompts: list[Prompt],
        options: Options,
        new_writer: Callable[[Sequence], ChoiceWriter],
    ) -> None:
        name = field(body, "model", str, served.name)
        if served.config.name:
            served.check_name(name)
        self.streams = field(body, "stream", bool, False)
        self._wants_receipt = field(body, "receipt", bool, False)
        self._streams_usage = field(field(body, "stream_options", dict, {}), "include_usage", bool, False)
        if body.get("speculate") is None:
            options = replace(options, speculate=served.config.speculate)
        choices = [
            replace(options, choice=index) for index in range(choice_count(served, body, len(prompts)))
        ]
        self.sequences = [served.sequence(prompt, choice) for prompt in prompts for choice in choices]
        self._writers = list(map(new_writer, self.sequences))
        self.id = f"{names.id_prefix}-{secrets.token_hex(12)}"
        self._head: Json = {  # what the response, or each of its chunks, begins with
            "id": self.id,
            "object": names.chunk if self.streams else names.whole,
            "created": int(time.time()),
            "model": served.name,
            "system_fingerprint": served.fingerprint,
            **({"usage": None} if self.streams and self._streams_usage else {}),
        }

    def response(self, receipt: Json) -> bytes:
        choices = [{"index": index, **writer.whole()} for index, writer in enumerate(self._writers)]
        return encoded(self._head | {"choices": choices} | self._tail(receipt))

    def events(self, updates: list[Update]) -> bytes:
        return b"".join(
            event(self._head | {"choices": [{"index": choice, **chunk}]})
            for choice, delta, is_last in updates
            for chunk in self._writers[choice].chunks(delta, is_last)
        )

    def last_events(self, receipt: Json) -> bytes:
        tail = self._tail(receipt)
        return (event(self._head | {"choices": []} | tail) if tail else b"") + b"data: [DONE]\n\n"

    def _tail(self, receipt: Json) -> Json:
        """What follows the choices."""
        tail = {"usage": self._usage()} if self._streams_usage or not self.streams else {}
        return tail | {"receipt": receipt} if self._wants_receipt else tail

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [sequence for sequence in self.sequences if not sequence.options.choice]
        prompt = sum(len(sequence.prompt.ids) for sequence in firsts)
        completion = sum(sequence.generated for sequence in self.sequences)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.usage.cached_tokens for each in firsts)},
        }


def choice_count(served: ServedModel, body: Json, prompts: int) -> int:
    """The parameter `n`, checked against what the server can hold."""
    most = min(_MOST_SEQUENCES, served.config.slots + served.config.queue)
    choices = integer_field(body, "n", 1, most) or 1
    if prompts * choices > most:
        message = f"the request asks for {prompts * choices} answers, and the most is {most}; split it"
        raise ApiError(message, "prompt")
    return choices


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """A model's vocabulary may be padded beyond its tokenizer's."""
    return tokenizer.bytes_of(token) if token < tokenizer.size else b""


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A token that holds only part of a character is written as its bytes, so that such tokens differ."""
    data = token_bytes(tokenizer, token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
