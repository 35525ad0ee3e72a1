"""The tools that a model may call, and the JSON Schema that forces a call on any model."""

from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]
# "generic" is for a template that ignores tools, or writes calls in a form that parsers.py does not read.
# The tools are then described in the prompt.
ToolFormat = Literal["hermes", "llama", "mistral", "generic"]

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_NAME_TO_SCHEMA = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True)
class Tools:
    offered: list[Json]  # those that the prompt shows
    callable: dict[str, Json]  # those that may be called, by name, with the schemas of their arguments
    is_forced: bool  # the output must be a call
    is_single: bool  # it may have only one


def output_schema(tools: Tools, content: Json | None, tool_format: ToolFormat) -> Json | None:
    """The schema that the output must follow, if any. `content` is the one that was asked for its text.

    With a forced call, it allows only calls. Otherwise it allows that content or a call.
    """
    if not tools.callable or not (tools.is_forced or content is not None):
        return content
    key = "parameters" if tool_format == "llama" else "arguments"
    parts = {f"tool{index}": _closed(schema) for index, schema in enumerate(tools.callable.values())}
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, key: {"$ref": f"#/$defs/{part}"}},
            "required": ["name", key],
            "additionalProperties": False,
        }
        for name, part in zip(tools.callable, parts, strict=True)
    ]
    schema: Json = {"anyOf": calls}
    if content is not None and not tools.is_forced:
        parts["content"], schema = content, {"anyOf": [*calls, {"$ref": "#/$defs/content"}]}
    elif not tools.is_single and tool_format != "llama":  # Llama's template refuses a turn with two calls
        schema = {"type": "array", "items": schema, "minItems": 1}
    return schema | {"$defs": {part: _relocated(value, f"#/$defs/{part}") for part, value in parts.items()}}


def _closed(schema: Json) -> Json:
    """Forbids arguments that a plain schema does not list, or a small model would invent more for ever."""
    listed, required = schema.get("properties", {}), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    closes = is_plain and all(str(name) in listed for name in required)
    return {"type": "object", **schema} | ({"additionalProperties": False} if closes else {})


def _relocated(schema: Any, root: str) -> Any:
    """A copy of the schema whose references to its own parts hold once it is placed at `root`."""
    if isinstance(schema, list):
        return [_relocated(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = dict(schema)
    for key, value in schema.items():
        if key in _NAME_TO_SCHEMA and isinstance(value, dict):  # its keys are names, even "enum"
            moved[key] = {name: _relocated(inner, root) for name, inner in value.items()}
        elif key not in ("const", "enum"):
            moved[key] = _relocated(value, root)
    if isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = root + target[1:]
    return moved
