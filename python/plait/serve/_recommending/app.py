"""The routes."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from plait.serve._base import Endpoint, base_app
from plait.serve._body import Body, read_body
from plait.serve._guard import Access
from plait.serve._json import Object, json_response
from plait.serve._recommending.bodies import EventsBody, SimilarBody, SuggestBody
from plait.serve._recommending.service import Service

_AnyBody = TypeVar("_AnyBody", bound=Body)

_SECONDS = [step * 10.0**power for power in range(-3, 1) for step in (1, 2.5, 5)]


def make_app(service: Service, access: Access) -> FastAPI:
    registry = _gauges(service)
    seconds = Histogram("plait_request_seconds", "From a request's last byte.", buckets=_SECONDS, registry=registry)

    def route(body: type[_AnyBody], answer: Callable[[_AnyBody], Object]) -> tuple[type[Body], Endpoint]:
        async def endpoint(request: Request) -> Response:
            raw = await read_body(request)
            with seconds.time():
                return json_response(service.answer(lambda: answer(body.parse(raw))))

        return body, endpoint

    posts = {
        "/v1/suggest": route(SuggestBody, service.suggest),
        "/v1/events": route(EventsBody, service.add_events),
        "/v1/similar": route(SimilarBody, service.similar),
    }
    app = base_app(access, posts)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok", "loads": service.loads})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _gauges(service: Service) -> CollectorRegistry:
    registry, visitors = CollectorRegistry(), service.visitors
    ProcessCollector(registry=registry)
    for name, meaning, read in (
        ("plait_kv_used_bytes", "Cached histories.", lambda: visitors.cached_bytes),
        ("plait_held_events", "Visitors' events that the model's log lacks.", lambda: visitors.held_events),
        (
            "plait_forgotten_events",
            "Such events that were dropped for lack of room.",
            lambda: visitors.forgotten_events,
        ),
    ):
        Gauge(name, meaning, registry=registry).set_function(read)
    return registry
