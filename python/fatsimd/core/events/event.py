"""What subscribers receive."""

from typing import Any, Literal, NamedTuple

Kind = Literal[
    "tuning_started",
    "tuning_promoted",
    "tuning_rejected",
    "vectorized",
    "not_vectorized",
    "fallback",
    "regression",
    "kernel_switched",
]

_SCHEMA = 1


class Event(NamedTuple):
    kind: Kind
    message: str
    time: float  # seconds since 1970
    details: dict[str, Any]  # of JSON's types

    def record(self) -> dict[str, Any]:
        """The JSON object that the audit log, a webhook and the server give for it."""
        return {"schema": _SCHEMA, **self._asdict()}
