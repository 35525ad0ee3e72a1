"""The paths of OpenAI's API."""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fatsimd.server.http.wire import json_response
from fatsimd.server.inference.handler import Service
from fatsimd.server.openai.chat import ChatRequest
from fatsimd.server.openai.completions import TextRequest


def openai_routes(service: Service) -> list[Route]:
    served = service.served
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "fatsimd"}
    card["max_model_len"] = served.context

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        served.check_name(request.path_params["name"])
        return json_response(card)

    return [
        service.route("/v1/chat/completions", ChatRequest),
        service.route("/v1/completions", TextRequest),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
    ]
