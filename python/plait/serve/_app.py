"""The routes."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from plait.serve._base import Endpoint, base_app
from plait.serve._body import Body, read_body
from plait.serve._exchange import Exchange, Service
from plait.serve._guard import Access
from plait.serve._json import json_response
from plait.serve._model import Model
from plait.serve._page import chat_page
from plait.serve._protocols.base import GenerationBody, QueryBody
from plait.serve._protocols.chat_completions import ChatCompletionsBody
from plait.serve._protocols.completions import CompletionsBody
from plait.serve._protocols.messages import CountTokensBody, MessagesBody
from plait.serve._protocols.responses import ResponsesBody
from plait.serve._protocols.tokens import DetokenizeBody, TokenizeBody

_GENERATING: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatCompletionsBody,
    "/v1/completions": CompletionsBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_QUERIES: dict[str, type[QueryBody]] = {
    "/v1/messages/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def make_app(model: Model, access: Access) -> FastAPI:
    service = Service(model)
    posts: dict[str, tuple[type[Body], Endpoint]] = {}
    posts |= {path: (protocol, _generating(service, protocol)) for path, protocol in _GENERATING.items()}
    posts |= {path: (query, _querying(service, query)) for path, query in _QUERIES.items()}
    app = base_app(access, posts)
    _add_descriptions(app, service)
    return app


def _generating(service: Service, protocol: type[GenerationBody]) -> Endpoint:
    async def generate(request: Request) -> Response:
        return Exchange(service, protocol, await read_body(request))

    return generate


def _querying(service: Service, query: type[QueryBody]) -> Endpoint:
    def answer(raw: bytes) -> Response:
        body = query.parse(raw)
        service.model.check_name(body.model)
        return json_response(body.answer(service.model))

    async def look_up(request: Request) -> Response:
        raw = await read_body(request)
        with service.holding(1):
            return await service.in_thread(lambda: answer(raw))

    return look_up


def _add_descriptions(app: FastAPI, service: Service) -> None:
    model = service.model
    card = {
        "object": "model",
        "created": model.created,
        "owned_by": "plait",
        "max_model_len": model.info.max_context,
    }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response(
            {"object": "list", "data": [{"id": name} | card for name in (model.name, *model.adapters)]}
        )

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        model.check_name(name)
        return json_response({"id": name} | card)

    @app.get("/health")
    async def health() -> Response:
        model.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return chat_page()
