"""/v1/chat/completions."""

import secrets
from collections.abc import Collection

from fatsimd.llm.generate.openai_options import chat_logprobs
from fatsimd.llm.generate.prompts import chat_prompt
from fatsimd.llm.generate.sampler import LogProbability
from fatsimd.llm.generate.sequence import Delta, Sequence
from fatsimd.server.conversation import conversation
from fatsimd.server.errors import ApiError
from fatsimd.server.markup import Call, Calls, Thoughts
from fatsimd.server.order import Kind, Order, make_order, token_bytes, token_text
from fatsimd.server.parameters import (
    MOST_ALTERNATIVES,
    blaming,
    check_names,
    count,
    field,
    options_of,
    response_schema,
)
from fatsimd.server.served import Served
from fatsimd.server.tools import Tools, answer_schema, tools_of
from fatsimd.server.wire import Json

_KIND = Kind("chatcmpl", "chat.completion", "chat.completion.chunk")
_NAMES = (
    *("messages", "max_completion_tokens", "logprobs", "top_logprobs"),
    *("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "date"),
)


def chat_order(served: Served, body: Json) -> Order:
    check_names(body, _NAMES)
    tools, wants_logprobs = tools_of(body), field(body, "logprobs", bool, False)
    with blaming("top_logprobs"):
        logprobs = chat_logprobs(wants_logprobs, count(body, "top_logprobs", 0, MOST_ALTERNATIVES))
    if tools.callable and body.get("regex") is not None:
        raise ApiError('regex leaves no way to call a tool; drop it, or set tool_choice to "none"', "regex")
    limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    options = options_of(
        body,
        max_tokens=count(body, limit, 0, 2**63),
        json_schema=answer_schema(tools, response_schema(body), served.manners.dialect),
        logprobs=logprobs,
    )
    messages, variables = conversation(body.get("messages"), tools.offered, served.manners)
    variables = field(body, "chat_template_kwargs", dict, {}) | variables
    prompt = chat_prompt(served.model.tokenizer, messages, date=field(body, "date", str), variables=variables)
    return make_order(served, body, _KIND, [prompt], options, lambda it: _Writer(served, it, tools))


class _Writer:
    def __init__(self, served: Served, answer: Sequence, tools: Tools) -> None:
        self._tokenizer, self._answer = served.model.tokenizer, answer
        options, self._thoughts = answer.options, None
        if served.manners.thinks and options.json_schema is None and options.regex is None:
            opening = self._tokenizer.detokenize(answer.prompt.ids[-16:])  # a template may open it
            self._thoughts = Thoughts(is_inside=opening.rstrip().endswith("<think>"))
        self._calls = Calls(tools, options.json_schema is not None) if tools.callable else None
        self._has_begun = False

    def whole(self) -> Json:
        result = self._answer.result()
        reasoning, content, calls = self._parts(result.text, True)
        message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = list(map(_call, calls))
        logprobs = None if result.logprobs is None else self._logprobs(result.logprobs)
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason(calls)}

    def chunks(self, piece: Delta, is_last: bool) -> list[Json]:
        chunks = [] if self._has_begun else [_chunk({"role": "assistant", "content": ""})]
        self._has_begun = True
        reasoning, content, calls = self._parts(piece.text, is_last)
        delta = {key: text for key, text in (("reasoning_content", reasoning), ("content", content)) if text}
        if delta or piece.logprobs:
            chunks.append(_chunk(delta, self._logprobs(piece.logprobs) if piece.logprobs else None))
        chunks += [_chunk({"tool_calls": [{"index": at, **_call(call)}]}) for at, call in enumerate(calls)]
        return [*chunks, _chunk({}, None, self._finish_reason(calls))] if is_last else chunks

    def _parts(self, text: str, is_last: bool) -> tuple[str, str, list[Call]]:
        reasoning, content = self._thoughts.push(text, is_last) if self._thoughts else ("", text)
        if not self._calls:
            return reasoning, content, []
        content = self._calls.push(content)
        rest, calls = self._calls.finish() if is_last else ("", [])
        return reasoning, content + rest, calls

    def _finish_reason(self, calls: list[Call]) -> str | None:
        reason = self._answer.finish_reason
        return "tool_calls" if calls and reason == "stop" else reason

    def _logprobs(self, entries: Collection[LogProbability]) -> Json:
        content = [
            self._token(token, logprob) | {"top_logprobs": [self._token(*other) for other in top]}
            for token, logprob, top in entries
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        text, data = token_text(self._tokenizer, token), token_bytes(self._tokenizer, token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}


def _chunk(delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _call(call: Call) -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
