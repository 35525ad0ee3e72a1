"""The monitoring routes, for an audio stream in this process."""

import contextlib
from typing import Any

from fatsimd._errors import ArgumentError
from fatsimd.dsp import Stream
from fatsimd.server.http.config import ServerConfig
from fatsimd.server.monitoring import MonitorHooks, serve_monitoring

_PLAN_KEYS = "backend", "threads", "kernels", "steps", "specialized", "plan_changes", "replanning"


def monitoring(
    stream: Stream, *, host: str = "127.0.0.1", port: int = 8000, api_key: str | None = None
) -> contextlib.AbstractContextManager[str]:
    """Serves from other threads until the block ends, and gives the URL.

    After a kernel has been switched on or off, the stream chooses its kernels again before its next block.
    """
    if not isinstance(stream, Stream):
        raise ArgumentError(f"the stream is {stream!r:.60}; give what `Program.stream` returns")

    def plan() -> dict[str, Any]:
        receipt = stream.receipt
        return {"explanation": stream.explain(), **{key: receipt.get(key) for key in _PLAN_KEYS}}

    hooks = MonitorHooks(plan, stream.profile)
    try:
        stream.profile()
    except ArgumentError:  # the stream records none
        hooks = MonitorHooks(plan)
    return serve_monitoring(hooks, ServerConfig(host, port, api_key))
