"""What every server has: its guard, its errors, and a description of its routes."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cache

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from plait import __version__
from plait.serve._body import Body
from plait.serve._errors import ApiError
from plait.serve._guard import Access, Guard
from plait.serve._json import Object, json_response

Endpoint = Callable[[Request], Awaitable[Response]]

_SCHEMA = "#/components/schemas/{model}"


def base_app(access: Access, posts: Mapping[str, tuple[type[Body], Endpoint]]) -> FastAPI:
    """An endpoint parses its own body, since FastAPI would do that on the event loop."""
    app = FastAPI(title="Plait", version=__version__, openapi_url=None, redirect_slashes=False)
    for path, (body, endpoint) in posts.items():
        content = {"application/json": {"schema": {"$ref": _SCHEMA.format(model=body.__name__)}}}
        described = {"requestBody": {"required": True, "content": content}}
        app.post(path, summary=body.__doc__, openapi_extra=described)(endpoint)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        schemas = _body_schemas(*(body for body, _ in posts.values()))
        return json_response(app.openapi() | {"components": {"schemas": schemas}})

    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, access)
    if access.origins:  # Outermost, since a browser's preflight carries no key.
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app


@cache
def _body_schemas(*bodies: type[Body]) -> Object:
    _, schema = models_json_schema([(body, "validation") for body in bodies], ref_template=_SCHEMA)
    schemas: Object = schema["$defs"]
    for body in bodies:
        others: Object = {name: {} for name in sorted(body.passed_on | body.ignored)}
        schemas[body.__name__]["properties"] = others | schemas[body.__name__]["properties"]
        schemas[body.__name__]["additionalProperties"] = False
    return schemas


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        response = ApiError(f"{request.method} {path} is not supported", status=error.status_code).response(path)
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, ApiError) else ApiError("the body was cut short")).response(path)
