"""The routes that belong to no vendor's API: receipts, health and metrics."""

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fatsimd.server.http.errors import ApiError
from fatsimd.server.http.wire import json_response
from fatsimd.server.inference.handler import Service


def service_routes(service: Service) -> list[Route]:
    async def receipt(request: Request) -> Response:
        id, choice = request.path_params["id"], request.query_params.get("choice", "0")
        if found := service.receipts.find(id, choice):
            return Response(found, media_type="application/json")
        message = f"there is no receipt for choice {choice:.9} of {id!r:.60}; only the latest ones are kept"
        raise ApiError(message, code="receipt_not_found", status=404)

    async def health(request: Request) -> Response:
        if not service.thread.is_alive:
            raise ApiError("the model's thread has ended; restart the server", status=503)
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), media_type=kind)

    return [Route("/v1/receipts/{id}", receipt), Route("/health", health), Route("/metrics", metrics)]
