"""The paths of OpenAI's API."""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fatsimd.server.http.wire import json_response
from fatsimd.server.inference.handler import Service
from fatsimd.server.openai.chat import parse_chat
from fatsimd.server.openai.completions import parse_completion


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
        service.route("/v1/chat/completions", parse_chat),
        service.route("/v1/completions", parse_completion),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
    ]
