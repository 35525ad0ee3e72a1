"""Options as OpenAI's API and its clients write them. The server and batch jobs both read them here."""

import math
from collections.abc import Mapping
from typing import Any

from fatsimd._errors import ArgumentError


def finite(text: str) -> float:
    """A JSON decoder's hook for floats. Without it, NaN would be accepted, and 1e999 as infinity."""
    if not math.isfinite(number := float(text)):
        raise ArgumentError(f"{text:.40} is not a number that JSON has; write null for a missing value")
    return number


def integral(value: Any) -> Any:
    """JSON has one kind of number: some clients write 2 as 2.0, and so do tables with gaps in a column."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def normalized_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's seeds have a sign, and other servers' clients switch off top_k with -1 and stop with ""."""
    plain = {name: integral(value) for name, value in options.items()}
    if type(seed := plain.get("seed")) is int and -(2**63) <= seed < 0:
        plain["seed"] = seed + 2**64
    return plain | {name: None for name, off in (("top_k", -1), ("stop", "")) if plain.get(name) == off}


def chat_logprobs(is_wanted: bool, top_logprobs: Any) -> Any:
    """The option `logprobs`, from a chat request's two parameters."""
    if top_logprobs and not is_wanted:
        raise ArgumentError("top_logprobs is given without logprobs; set that to true")
    return integral(top_logprobs or 0) if is_wanted else None


def format_schema(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case (
            {"type": "json_schema", "json_schema": {"schema": dict(schema)}}
            | {"type": "json_object", "schema": dict(schema)}  # as llama.cpp takes it
        ):
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise ArgumentError(
        f"response_format is {response_format!r:.60}; "
        'give the type "text" or "json_object", or "json_schema" with json_schema.schema'
    )
