"""One request for generated text, from its body to the last byte of its response."""

import asyncio
import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from prometheus_client.exposition import choose_encoder
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from fatsimd.llm.generate.sequence import Sequence
from fatsimd.server.http.config import MEBIBYTE
from fatsimd.server.http.wire import ApiError, Json, as_api_error, encoded, event, json_response
from fatsimd.server.inference.engine_thread import EngineThread, OutputQueue, Update
from fatsimd.server.inference.metrics import Metrics
from fatsimd.server.inference.served_model import ServedModel

_BODY_SECONDS = 60
_ERROR_EVENT_SECONDS = 1  # to tell a streaming client why its stream ends
_BYTES_PER_WRITE = 1 << 16  # uvicorn waits for a slow reader only between writes
_CLIENT_LEFT = 499  # the status under which nginx logs that
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}

_Result = TypeVar("_Result")
_MOST_RECEIPT_BYTES = 8 * MEBIBYTE


class ApiRequest(Protocol):
    """What an API makes of a body: sequences to run, and how to write them out in that API's format.

    `receipt` is always that of the first sequence.
    """

    id: str
    sequences: list[Sequence]
    streams: bool

    def response(self, receipt: Json) -> bytes:
        """The whole body, if it does not stream."""

    def events(self, updates: list[Update]) -> bytes: ...

    def last_events(self, receipt: Json) -> bytes: ...


Parser = Callable[[ServedModel, bytes], ApiRequest]


class ReceiptStore:
    """The latest receipts, kept as JSON so that their requests can be freed. Threads may share it."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def keep(self, id: str, choice: int, receipt: bytes) -> None:
        with self._lock:
            while self._kept and self._bytes + len(receipt) > _MOST_RECEIPT_BYTES:
                self._bytes -= len(self._kept.popitem(last=False)[1])
            self._kept[id, str(choice)] = receipt
            self._bytes += len(receipt)

    def find(self, id: str, choice: str) -> bytes | None:
        with self._lock:
            return self._kept.get((id, choice))


class Service:
    """What all requests share."""

    def __init__(self, served: ServedModel) -> None:
        self.served, self.thread, self.receipts = served, EngineThread(served.new_scheduler), ReceiptStore()
        self.open_sequences = 0  # each counts from its request's first byte until its response's last
        self.metrics = Metrics(served, self.thread, lambda: self.open_sequences)
        self._pool = ThreadPoolExecutor(4, "fatsimd request")

    def route(self, path: str, parse: Parser) -> Route:
        async def endpoint(request: Request) -> _Handler:
            return _Handler(self, parse)

        return Route(path, endpoint, methods=["POST"])

    def own_routes(self) -> list[Route]:
        """Those that belong to no vendor's API."""

        async def receipt(request: Request) -> Response:
            id, choice = request.path_params["id"], request.query_params.get("choice", "0")
            if found := self.receipts.find(id, choice):
                return Response(found, media_type="application/json")
            message = (
                f"there is no receipt for choice {choice:.9} of {id!r:.60}; only the latest ones are kept"
            )
            raise ApiError(message, code="receipt_not_found", status=404)

        async def health(request: Request) -> Response:
            if not self.thread.is_alive():
                raise ApiError("the model's thread has ended; restart the server", status=503)
            return json_response({"status": "ok"})

        async def metrics(request: Request) -> Response:
            encode, kind = choose_encoder(request.headers.get("accept", ""))
            return Response(encode(self.metrics.registry), media_type=kind)

        return [Route("/v1/receipts/{id}", receipt), Route("/health", health), Route("/metrics", metrics)]

    async def in_thread(self, work: Callable[[], _Result]) -> _Result:
        """For work whose time grows with the size of a request, so that other streams go on meanwhile."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)


class _Handler:
    """An ASGI application for one request."""

    def __init__(self, service: Service, parse: Parser) -> None:
        self._service, self._parse, self._config = service, parse, service.served.config
        self._reserved, self._start = 0, time.monotonic()
        self._output: OutputQueue | None = None
        self._has_sent_headers = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, self._send, status = self._service, send, 200
        failure = None
        try:
            self._reserve(1)
            await self._respond_in_time(await self._read_body(Request(scope, receive)), receive)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except asyncio.CancelledError:  # by uvicorn, when the time to drain is over
            failure = ApiError("the server is shutting down", code="shutting_down", status=503)
        except Exception as error:
            failure = as_api_error(error).with_traceback(None)  # whose frames would keep the request alive
        finally:
            service.open_sequences -= self._reserved
            if self._output:
                if self._output.unfinished:
                    service.thread.abort(self._output)
                service.metrics.count(self._output, self._start, time.monotonic())
        service.metrics.requests.labels(failure.status if failure else status).inc()
        if failure and not self._has_sent_headers:
            await failure.response()(scope, receive, send)
        elif failure and self._output and self._output.streams:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._write(event(failure.document()), True), _ERROR_EVENT_SECONDS)

    def _reserve(self, sequences: int) -> None:
        service = self._service
        if service.open_sequences + sequences > self._config.slots + self._config.queue:
            others = service.open_sequences - self._reserved
            message = f"the server is busy with {others} answers; try again later"
            raise ApiError(message, code="queue_full", status=429)
        service.open_sequences += sequences
        self._reserved += sequences

    async def _read_body(self, request: Request) -> bytes:
        most, body = self._service.served.body_bytes, bytearray()

        def check(size: int) -> None:
            if size > most:
                message = f"the body has more than {most} bytes; shorten it, or raise --max-body"
                raise ApiError(message, code="request_too_large", status=413)

        async def read() -> None:
            async for part in request.stream():
                body.extend(part)
                check(len(body))

        check(int(request.headers.get("content-length", 0)))
        seconds = min(_BODY_SECONDS, self._config.timeout)
        try:
            await asyncio.wait_for(read(), seconds)
        except asyncio.TimeoutError:
            raise ApiError(f"the body did not arrive in {seconds:g} s", code="timeout", status=408) from None
        return bytes(body)

    async def _respond_in_time(self, body: bytes, receive: Receive) -> None:
        """Gives up if the time is over, or if the client leaves: after the body, `receive` says only that."""
        timeout = self._config.timeout
        work, disconnect = asyncio.ensure_future(self._respond(body)), asyncio.ensure_future(receive())
        try:
            left = self._start + timeout - time.monotonic()
            done, _ = await asyncio.wait(
                (work, disconnect), timeout=left, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            work.cancel()
            disconnect.cancel()
        if work in done:
            return work.result()
        if done:
            raise ClientDisconnect
        message = f"the request took more than {timeout:g} s; ask for fewer tokens, or raise --timeout"
        raise ApiError(message, code="timeout", status=504)

    async def _respond(self, body: bytes) -> None:
        service = self._service
        request = await service.in_thread(lambda: self._parse(service.served, body))
        self._reserve(len(request.sequences) - 1)
        self._output = output = OutputQueue(request.sequences, request.streams)
        service.thread.submit(output)
        if request.streams:
            return await self._stream(request, output)
        while output.unfinished:
            await output.get()
        data = await service.in_thread(lambda: request.response(self._keep_receipts(request)))
        headers = {"content-type": "application/json", "content-length": str(len(data))}
        await self._send_headers(request, headers)
        await self._write(data, True)

    async def _stream(self, request: ApiRequest, output: OutputQueue) -> None:
        await self._send_headers(request, _STREAM_HEADERS)
        while output.unfinished:
            updates = await output.get()
            if not output.unfinished:  # first, since a client may ask for a receipt once it sees the end
                receipt = await self._service.in_thread(lambda: self._keep_receipts(request))
            await self._write(request.events(updates), False)
        await self._write(request.last_events(receipt), True)

    def _keep_receipts(self, request: ApiRequest) -> Json:
        """Returns that of the first sequence."""
        first: Json = {}
        for choice, sequence in enumerate(request.sequences):
            receipt = sequence.result().receipt
            self._service.receipts.keep(request.id, choice, encoded(receipt))
            first = first or receipt
        return first

    async def _send_headers(self, request: ApiRequest, headers: dict[str, str]) -> None:
        named = headers | {"x-request-id": request.id}
        pairs = [(name.encode(), value.encode()) for name, value in named.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})
        self._has_sent_headers = True

    async def _write(self, data: bytes, is_last: bool) -> None:
        for start in range(0, len(data), _BYTES_PER_WRITE):
            end = start + _BYTES_PER_WRITE
            has_more = not is_last or end < len(data)
            await self._send({"type": "http.response.body", "body": data[start:end], "more_body": has_more})
