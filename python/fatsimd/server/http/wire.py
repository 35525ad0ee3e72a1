"""JSON as it is sent. It is all ASCII, so no client's idea of a line break can cut an event."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encoded(document: Any) -> bytes:
    return _encode(document).encode()


def event(document: Any) -> bytes:
    return b"data: %b\n\n" % encoded(document)


def json_response(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(document), status, headers, "application/json")
