"""From a request's bytes to checked fields."""

import asyncio
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails, from_json
from starlette.requests import Request

from plait.serve import _limits
from plait.serve._errors import ApiError
from plait.serve._json import Object


class Part(BaseModel):
    """An object inside a body. Clients add notes of their own to these, such as `cache_control`, which are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Format(Part):
    """An object that restricts the output, and in which an unknown field could be a misplaced schema."""

    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: Object | None = Field(None, alias="schema")


class Body(Part):
    """A whole body, in which null means not given and an unknown field is refused."""

    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the output."""
    neutral: ClassVar[Mapping[str, object]] = {}
    """Fields that are not supported, each with the value that asks for nothing."""
    passed_on: ClassVar[frozenset[str]] = frozenset()
    """Fields that `Generator` checks, and that end up in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            data = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise ApiError("the body must be a JSON object")
        given = {name: value for name, value in data.items() if cls._matters(name, value)}
        for name in given:
            if name not in cls.model_fields and name not in cls.passed_on:
                raise ApiError(f"{name} is not supported", name, code="unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = [(_path(given, each), each) for each in error.errors(include_url=False)]
            # Of the types that a field may have, the one that matched furthest is the one that was meant.
            path, problem = max(problems, key=lambda each: (len(each[0]), not each[1]["type"].endswith("_type")))
            field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
            raise ApiError(_words_for(problem), field or None) from None

    @classmethod
    def _matters(cls, name: str, value: object) -> bool:
        return value is not None and name not in cls.ignored and value != cls.neutral.get(name)


def _words_for(problem: ErrorDetails) -> str:
    if problem["type"] == "union_tag_invalid":
        return "the type {tag!r} is not supported, only {expected_tags}".format_map(problem["ctx"])
    return problem["msg"].removeprefix("Value error, ")


def _path(data: Any, problem: ErrorDetails) -> list[str | int]:
    """Where a problem lies, without the names of the types that pydantic tried on the way."""
    path = []
    for step, following in zip(problem["loc"], (*problem["loc"][1:], None), strict=True):
        # The name of a type can also be that of one of its fields, as in {"type": "text", "text": ...}.
        is_key = isinstance(data, dict) and step in data and not (data.get("type") == step and following in data)
        if problem["type"] == "missing" and following is None:
            path.append(step)
        elif is_key or (isinstance(data, list) and isinstance(step, int)):
            path.append(step)
            data = data[step]
    return path


async def read_body(request: Request) -> bytes:
    """Refuses a body that is too long as soon as that shows."""
    raw = bytearray()
    if int(request.headers.get("content-length", 0)) <= _limits.BODY_BYTES:
        try:
            async with asyncio.timeout(_limits.BODY_SECONDS):
                async for chunk in request.stream():
                    raw += chunk
                    if len(raw) > _limits.BODY_BYTES:
                        break
                else:
                    return bytes(raw)
        except TimeoutError:
            raise ApiError(f"the body must arrive within {_limits.BODY_SECONDS} seconds", status=408) from None
    raise ApiError(f"the body may have at most {_limits.BODY_BYTES >> 20} MiB", status=413)
