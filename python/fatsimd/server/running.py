"""A server's life: its socket, its start, and how it ends."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable

from fatsimd._errors import UnsupportedError
from fatsimd.llm.generate.engine import Engine
from fatsimd.server.settings import Settings
from fatsimd.tuning.profiles.files import store

try:
    import uvicorn

    from fatsimd.server.exchange import Service
    from fatsimd.server.listening import http_server, listen, url_of
    from fatsimd.server.routes import make_app
    from fatsimd.server.served import Served, make_served
except ModuleNotFoundError as error:
    _need = f"the server needs {str(error.name).partition('.')[0]}"
    raise UnsupportedError(f"{_need}; install it with: pip install 'fatsimd[server]'") from None


def serve(settings: Settings, load: Callable[[], Engine], announce: Callable[[Served, str], None]) -> None:
    """Until SIGTERM or Ctrl-C. The port comes first, so that a busy one is known before a download."""
    with listen(settings) as listener:
        service = Service(make_served(load(), settings))
        logging.basicConfig(format="%(message)s")
        gc.freeze()  # or each full collection would walk the vocabulary, and stall every stream
        server = http_server(make_app(service), settings, listener)
        # uvicorn raises the signal again once it has drained, which is not to end the process.
        signal.signal(signal.SIGTERM, server.handle_exit)
        announce(service.served, url_of(listener))
        try:
            asyncio.run(_run(server, listener, service))
        finally:
            profiler = service.served.profiler
            if settings.store_profile and profiler and (profile := profiler.recorder.profile()).calls:
                store(profile)


async def _run(server: uvicorn.Server, listener: socket.socket, service: Service) -> None:
    service.engine.start()
    try:
        await server.serve([listener])
    finally:
        service.engine.stop()
