"""From OpenAI's messages and tools to those that a model's chat template understands."""

import hashlib
import json
import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from fatsimd._errors import Error
from fatsimd.llm.chat.renderer import checked_message
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.generate.prompts import chat_prompt
from fatsimd.server.errors import wrong
from fatsimd.server.wire import Json

# "described" is for a template that ignores tools, or writes calls in a form that is not read here.
Dialect = Literal["hermes", "llama", "mistral", "described"]

_ROLES = {"developer": "system", "function": "tool"}
_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_SIGNS: dict[Dialect, str] = {
    "hermes": r'<tool_call>\s*\{"name": "probe_call"',
    "mistral": r'\[TOOL_CALLS\]\s*(\[\{"name": ")?probe_call',
    "llama": r'(<\|end_header_id\|>\s*|<\|python_tag\|>)\{"name": "probe_call", "parameters"',
}
_DESCRIPTION = """You can call these functions, each given with the JSON Schema of its arguments:
{tools}

To call one, write this, once for each call:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments}}}}
</tool_call>
Its result comes back in <tool_response> tags. If you need no function, just answer."""


@dataclass(frozen=True)
class Manners:
    dialect: Dialect
    takes_system: bool
    thinks: bool


def find_manners(model: Engine) -> Manners:
    """Tries the template, since neither a model's name nor its architecture says what that does."""

    def written(messages: list[Json], **variables: Any) -> str:
        try:
            return model.tokenizer.detokenize(chat_prompt(model.tokenizer, messages, variables=variables).ids)
        except Error:
            return ""

    user = {"role": "user", "content": "Hi"}
    call = {"id": "123456789", "type": "function", "function": {"name": "probe_call", "arguments": {"a": 1}}}
    history: list[Json] = [user, {"role": "assistant", "content": "", "tool_calls": [call]}]
    history.append({"role": "tool", "content": "probe_result", "tool_call_id": call["id"]})
    function = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
    text = written(history, tools=[{"type": "function", "function": function}])
    is_whole = "probe_tool" in text and "probe_result" in text
    known = [dialect for dialect, sign in _SIGNS.items() if is_whole and re.search(sign, text)]
    takes_system = "probe_system" in written([{"role": "system", "content": "probe_system"}, user])
    thinks = "think>" in (model.tokenizer.template or "")
    return Manners(known[0] if known else "described", takes_system, thinks)


def conversation(given: Any, tools: list[Json], manners: Manners) -> tuple[list[Json], Json]:
    """The template's messages and variables."""
    if not isinstance(given, list) or not given:
        raise wrong("messages", given, 'a list such as [{"role": "user", "content": "Hi"}]')
    messages = [_message(each, f"messages[{index}]", manners.dialect) for index, each in enumerate(given)]
    if manners.dialect != "described":
        return messages, {"tools": tools} if tools else {}
    messages = _in_plain_text(messages)
    if tools:
        description = _DESCRIPTION.format(tools="\n".join(_spelled(tool["function"]) for tool in tools))
        first, role = messages[0], "system" if manners.takes_system else "user"
        if first["role"] == role:
            first["content"] = f"{description}\n\n{first['content']}"
        else:
            messages.insert(0, {"role": role, "content": description})
    return messages, {}


def _message(given: Any, what: str, dialect: Dialect) -> Json:
    """Clients send an answer back with its empty fields, and templates only ask whether a key is there."""
    if isinstance(given, dict):
        if given.get("function_call"):
            raise wrong(f"{what}.function_call", given["function_call"], "tool_calls instead")
        given = {key: given[key] for key in _KEYS if given.get(key) not in (None, [])}
        if given.get("role") == "assistant":
            given.setdefault("content", "")
    message = checked_message(given, what)
    message["role"] = _ROLES.get(message["role"], message["role"])
    message["content"] = message.get("content") or ""
    if "tool_calls" in message:
        if not isinstance(calls := message["tool_calls"], list):
            raise wrong(f"{what}.tool_calls", calls, "a list")
        message["tool_calls"] = [_call(call, f"{what}.tool_calls", dialect) for call in calls]
    if "tool_call_id" in message:
        message["tool_call_id"] = _call_id(message["tool_call_id"], dialect)
    return message


def _call(call: Any, what: str, dialect: Dialect) -> Json:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
        case _:
            raise wrong(what, call, 'calls such as {"id": ID, "function": {"name": NAME, "arguments": "{}"}}')
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):  # the model wrote it so, and the client sends it back
            arguments = str(arguments)
    id = _call_id(call.get("id", ""), dialect)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_id(id: Any, dialect: Dialect) -> Any:
    """Mistral's templates take only nine letters or digits."""
    if dialect != "mistral" or re.fullmatch("[A-Za-z0-9]{9}", str(id)):
        return id
    return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]


def _in_plain_text(messages: list[Json]) -> list[Json]:
    plain: list[Json] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = message.pop("tool_calls", ())
            texts = [f"<tool_call>\n{_spelled(call['function'])}\n</tool_call>" for call in calls]
            plain.append(message | {"content": "\n".join(filter(None, [message["content"], *texts]))})
    return plain


def _spelled(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
