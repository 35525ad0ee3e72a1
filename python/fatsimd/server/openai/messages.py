"""Checks the messages and the tools of a chat request, and brings them into the form that llm/chat/ takes."""

import contextlib
import json
import re
from typing import Any

from fatsimd.llm.chat.renderer import checked_message
from fatsimd.llm.chat.tools import Tools
from fatsimd.server.http.wire import ApiError, Json, invalid_parameter
from fatsimd.server.openai.parameters import Parameters
from fatsimd.server.openai.unused import MESSAGE_FIELDS

_ROLES = {"developer": "system", "function": "tool"}
_TOOL = '{"type": "function", "function": {"name": NAME}}'
_CALL = '{"id": ID, "function": {"name": NAME, "arguments": "{}"}}'


def messages_of(body: Json) -> list[Json]:
    if not isinstance(given := body.get("messages"), list) or not given:
        raise invalid_parameter("messages", given, 'a list such as [{"role": "user", "content": "Hi"}]')
    return [_message(each, f"messages[{index}]") for index, each in enumerate(given)]


def _message(given: Any, what: str) -> Json:
    """Empty fields are dropped: clients send them back, and templates only ask whether a key is there."""
    if isinstance(given, dict):
        if given.get("function_call"):
            raise invalid_parameter(f"{what}.function_call", given["function_call"], "tool_calls instead")
        given = {key: given[key] for key in MESSAGE_FIELDS if given.get(key) not in (None, [])}
        if given.get("role") == "assistant":
            given.setdefault("content", "")
    message = checked_message(given, what)
    message["role"] = _ROLES.get(message["role"], message["role"])
    message["content"] = message.get("content") or ""
    if "tool_calls" in message:
        if not isinstance(calls := message["tool_calls"], list):
            raise invalid_parameter(f"{what}.tool_calls", calls, "a list")
        message["tool_calls"] = [_call(call, f"{what}.tool_calls") for call in calls]
    return message


def _call(call: Any, what: str) -> Json:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
        case _:
            raise invalid_parameter(what, call, f"calls such as {_CALL}")
    if isinstance(arguments, str):  # if the model wrote bad JSON, that stays as it is
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"id": call.get("id", ""), "type": "function", "function": {"name": name, "arguments": arguments}}


def tools_of(body: Parameters) -> Tools:
    offered = body.field("tools", list, [])
    schemas = dict(_function(tool, f"tools[{index}]") for index, tool in enumerate(offered))
    if len(schemas) < len(offered):
        raise ApiError("two tools have one name; rename one", "tools")
    is_single = not body.field("parallel_tool_calls", bool, True)
    match choice := body.get("tool_choice"):
        case "none":
            return Tools([], {}, False, is_single)
        case None | "auto":
            return Tools(offered, schemas, False, is_single)
        case "required" if offered:
            return Tools(offered, schemas, True, is_single)
        case {"type": "function", "function": {"name": str(name)}} if name in schemas:
            return Tools(offered, {name: schemas[name]}, True, True)
    wanted = f'"none" or "auto", or with tools "required" or {_TOOL} of one'
    raise invalid_parameter("tool_choice", choice, wanted)


def _function(tool: Any, what: str) -> tuple[str, Json]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function}:
            if not re.fullmatch(r"[\w.:-]{1,128}", name):
                wanted = "up to 128 letters, digits, dots and dashes"
                raise invalid_parameter(f"{what}.function.name", name, wanted)
            return name, Parameters(function).field("parameters", dict, {})
    raise invalid_parameter(what, tool, _TOOL)
