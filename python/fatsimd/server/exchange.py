"""One request for answers, from its body to the last byte of its response."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from fatsimd.server.engine import Engine, Job
from fatsimd.server.errors import ApiError, explain
from fatsimd.server.metrics import Metrics
from fatsimd.server.order import Order
from fatsimd.server.parameters import parse_body
from fatsimd.server.receipts import Receipts
from fatsimd.server.served import Served
from fatsimd.server.wire import Json, encoded, event

_BODY_SECONDS = 60
_LAST_WORD_SECONDS = 1
_SLICE = 1 << 16  # uvicorn waits for a slow reader only between writes
_LEFT = 499  # as nginx logs it

_Result = TypeVar("_Result")
MakeOrder = Callable[[Served, Json], Order]


class Service:
    """What all requests share."""

    def __init__(self, served: Served) -> None:
        self.served, self.engine, self.receipts = served, Engine(served.new_scheduler), Receipts()
        self.places = 0  # one for each answer, until its client has been sent all of it
        self.metrics = Metrics(served, self.engine, lambda: self.places)
        self._helpers = ThreadPoolExecutor(4, "fatsimd request")

    async def aside(self, work: Callable[[], _Result]) -> _Result:
        """For what takes time with the size of a request, so that streams go on meanwhile."""
        return await asyncio.get_running_loop().run_in_executor(self._helpers, work)


class Exchange:
    """An ASGI application for one request."""

    def __init__(self, service: Service, make_order: MakeOrder) -> None:
        self._service, self._make_order = service, make_order
        self._places, self._start = 0, time.monotonic()
        self._job: Job | None = None
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, self._send, status = self._service, send, 200
        failure = None
        try:
            self._take_places(1)
            await self._while_wanted(await self._read_body(Request(scope, receive)), receive)
        except ClientDisconnect:
            status = _LEFT
        except asyncio.CancelledError:  # by uvicorn, when the time to drain is over
            failure = ApiError("the server is shutting down", code="shutting_down", status=503)
        except Exception as error:
            failure = explain(error).with_traceback(None)  # its frames hold the request
        finally:
            service.places -= self._places
            if self._job:
                if self._job.unfinished:
                    service.engine.cancel(self._job)
                service.metrics.count(self._job, self._start, time.monotonic())
        service.metrics.requests.labels(failure.status if failure else status).inc()
        if failure and not self._has_begun:
            await failure.response()(scope, receive, send)
        elif failure and self._job and self._job.streams:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._write(event(failure.document()), True), _LAST_WORD_SECONDS)

    def _take_places(self, count: int) -> None:
        service, settings = self._service, self._service.served.settings
        if service.places + count > settings.slots + settings.queue:
            message = f"the server is busy with {service.places - self._places} answers; try again later"
            raise ApiError(message, code="queue_full", status=429)
        service.places += count
        self._places += count

    async def _read_body(self, request: Request) -> bytes:
        served, body = self._service.served, bytearray()

        def check(size: int) -> None:
            if size > served.body_bytes:
                message = f"the body has more than {served.body_bytes} bytes; shorten it, or raise --max-body"
                raise ApiError(message, code="request_too_large", status=413)

        async def read() -> None:
            async for part in request.stream():
                body.extend(part)
                check(len(body))

        check(int(request.headers.get("content-length", 0)))
        seconds = min(_BODY_SECONDS, served.settings.timeout)
        try:
            await asyncio.wait_for(read(), seconds)
        except asyncio.TimeoutError:
            raise ApiError(f"the body did not arrive in {seconds:g} s", code="timeout", status=408) from None
        return bytes(body)

    async def _while_wanted(self, body: bytes, receive: Receive) -> None:
        """Answers until the client leaves or the time is up. After the body, only leaving can be received."""
        timeout = self._service.served.settings.timeout
        work, leaving = asyncio.ensure_future(self._answer(body)), asyncio.ensure_future(receive())
        try:
            left = self._start + timeout - time.monotonic()
            done, _ = await asyncio.wait((work, leaving), timeout=left, return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            leaving.cancel()
        if work in done:
            return work.result()
        if done:
            raise ClientDisconnect
        message = f"the request took more than {timeout:g} s; ask for fewer tokens, or raise --timeout"
        raise ApiError(message, code="timeout", status=504)

    async def _answer(self, body: bytes) -> None:
        service = self._service
        order = await service.aside(lambda: self._make_order(service.served, parse_body(body)))
        self._take_places(len(order.answers) - 1)
        self._job = job = Job(order.answers, order.streams)
        service.engine.submit(job)
        if order.streams:
            return await self._stream(order, job)
        while job.unfinished:
            await job.updates()
        document = await service.aside(lambda: self._document(order))
        await self._begin(order, {"content-type": "application/json", "content-length": str(len(document))})
        await self._write(document, True)

    async def _stream(self, order: Order, job: Job) -> None:
        headers = {
            "content-type": "text/event-stream",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        await self._begin(order, headers)
        head, ending = order.head | ({"usage": None} if order.wants_usage else {}), None
        while job.unfinished:
            updates = await job.updates()
            if not job.unfinished:  # a client that has seen the last finish_reason may ask for the receipt
                ending = await self._service.aside(lambda: self._ending(order, order.wants_usage))
            events = [
                event(head | {"choices": [{"index": choice, **chunk}]})
                for choice, piece, is_last in updates
                for chunk in order.writers[choice].chunks(piece, is_last)
            ]
            await self._write(b"".join(events), False)
        last = event(head | {"choices": []} | ending) if ending else b""
        await self._write(last + b"data: [DONE]\n\n", True)

    def _document(self, order: Order) -> bytes:
        choices = [{"index": index, **writer.whole()} for index, writer in enumerate(order.writers)]
        return encoded(order.head | {"choices": choices} | self._ending(order, True))

    def _ending(self, order: Order, with_usage: bool) -> Json:
        """Keeps the receipts, and returns what follows the choices."""
        ending: Json = {"usage": order.usage()} if with_usage else {}
        for choice, answer in enumerate(order.answers):
            receipt = answer.result().receipt
            self._service.receipts.keep(order.head["id"], choice, encoded(receipt))
            if order.wants_receipt and not choice:
                ending["receipt"] = receipt
        return ending

    async def _begin(self, order: Order, headers: dict[str, str]) -> None:
        named = headers | {"x-request-id": order.head["id"]}
        pairs = [(name.encode(), value.encode()) for name, value in named.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})
        self._has_begun = True

    async def _write(self, data: bytes, is_last: bool) -> None:
        for start in range(0, len(data), _SLICE):
            has_more = not is_last or start + _SLICE < len(data)
            part = data[start : start + _SLICE]
            await self._send({"type": "http.response.body", "body": part, "more_body": has_more})
