"""Chat templates, rendered in Jinja's sandbox with the helpers that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from plait._native import CheckpointError


class ChatTemplate:
    """Turns messages into the text after which the model writes its answer."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": lambda format: datetime.now().strftime(format)}
        self._defaults = {**named_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        try:
            self._template = environment.from_string(source, globals=helpers)
        except TemplateError as error:
            raise CheckpointError(f"the model's chat template is not valid Jinja: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The text of `messages`. `variables` are further names for the template, such as `tools`."""
        for message in messages:
            if "role" not in message or message.keys().isdisjoint({"content", "tool_calls"}):
                raise ValueError(f"a chat message needs the keys 'role' and 'content', got {list(message)}")
        try:
            return self._template.render({**self._defaults, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and may fail as any program does
            raise ValueError(f"the model's chat template refused the messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (declared by the base class)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
