"""Finds out what a chat template can do, and adapts messages and tools to that."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from fatsimd._errors import Error
from fatsimd.llm.chat.tools import Json, ToolFormat

# How each family's template writes the call that `probe_template` gives it.
_PROBE_CALLS: dict[ToolFormat, str] = {
    "hermes": r'<tool_call>\s*\{"name": "probe_call"',
    "mistral": r'\[TOOL_CALLS\]\s*(\[\{"name": ")?probe_call',
    "llama": r'(<\|end_header_id\|>\s*|<\|python_tag\|>)\{"name": "probe_call", "parameters"',
}
_GENERIC_INSTRUCTIONS = """You can call these functions, each given with the JSON Schema of its arguments:
{tools}

To call one, write this, once for each call:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments}}}}
</tool_call>
Its result comes back in <tool_response> tags. If you need no function, just answer."""


@dataclass(frozen=True)
class TemplateCapabilities:
    tool_format: ToolFormat
    has_system_role: bool
    has_reasoning: bool  # in a <think> block


def probe_template(source: str, render: Callable[[list[Json], Json], str]) -> TemplateCapabilities:
    """Renders sample messages: neither a model's name nor its architecture says what its template does."""

    def rendered(messages: list[Json], **variables: Any) -> str:
        try:
            return render(messages, variables)
        except Error:
            return ""

    user = {"role": "user", "content": "Hi"}
    call = {"id": "123456789", "type": "function", "function": {"name": "probe_call", "arguments": {"a": 1}}}
    history: list[Json] = [user, {"role": "assistant", "content": "", "tool_calls": [call]}]
    history.append({"role": "tool", "content": "probe_result", "tool_call_id": call["id"]})
    function = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
    text = rendered(history, tools=[{"type": "function", "function": function}])
    shows_tools = "probe_tool" in text and "probe_result" in text
    known = [name for name, pattern in _PROBE_CALLS.items() if shows_tools and re.search(pattern, text)]
    has_system_role = "probe_system" in rendered([{"role": "system", "content": "probe_system"}, user])
    return TemplateCapabilities(known[0] if known else "generic", has_system_role, "think>" in source)


def adapt_messages(
    messages: list[Json], tools: list[Json], capabilities: TemplateCapabilities
) -> tuple[list[Json], Json]:
    """The messages and the variables to give the template."""
    if capabilities.tool_format == "mistral":
        messages = list(map(_with_mistral_ids, messages))
    if capabilities.tool_format != "generic":
        return messages, {"tools": tools} if tools else {}
    messages = _with_calls_as_text(messages)
    if tools:
        instructions = _GENERIC_INSTRUCTIONS.format(tools="\n".join(map(_function_json, tools)))
        first, role = messages[0], "system" if capabilities.has_system_role else "user"
        if first["role"] == role:
            first["content"] = f"{instructions}\n\n{first['content']}"
        else:
            messages.insert(0, {"role": role, "content": instructions})
    return messages, {}


def _with_mistral_ids(message: Json) -> Json:
    """Mistral's templates only take the id of a call if it has nine letters or digits."""

    def short(id: Any) -> Any:
        is_valid = re.fullmatch("[A-Za-z0-9]{9}", str(id))
        return id if is_valid else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    message = dict(message)
    if "tool_calls" in message:
        message["tool_calls"] = [call | {"id": short(call["id"])} for call in message["tool_calls"]]
    if "tool_call_id" in message:
        message["tool_call_id"] = short(message["tool_call_id"])
    return message


def _with_calls_as_text(messages: list[Json]) -> list[Json]:
    """Calls become part of the assistant's text, and each run of results becomes one message of the user."""
    plain: list[Json] = []
    for are_results, group in groupby(map(dict, messages), lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = message.pop("tool_calls", ())
            texts = [f"<tool_call>\n{_function_json(call)}\n</tool_call>" for call in calls]
            plain.append(message | {"content": "\n".join(filter(None, [message["content"], *texts]))})
    return plain


def _function_json(tool_or_call: Json) -> str:
    return json.dumps(tool_or_call["function"], ensure_ascii=False)
