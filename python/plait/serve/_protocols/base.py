"""What all the protocols have in common."""

import uuid
from abc import ABC, abstractmethod
from typing import Annotated

from pydantic import Field

from plait.generate._options import CHAT_OPTIONS, TOOL_OPTIONS, Options
from plait.generate._reply import Piece
from plait.serve import _limits
from plait.serve._body import Body
from plait.serve._errors import ApiError
from plait.serve._json import Object
from plait.serve._model import Model
from plait.serve._task import Task, Usage

Count = Annotated[int, Field(ge=1, lt=2**63)]
Choices = Annotated[int, Field(ge=1, le=_limits.CHOICES)]
_StopString = Annotated[str, Field(min_length=1, max_length=_limits.STOP_CHARACTERS)]
Stop = _StopString | Annotated[list[_StopString], Field(max_length=_limits.STOP_STRINGS)]


class Writer(ABC):
    """Writes one reply, either as server-sent events or whole."""

    def __init__(self, model: Model, task: Task, usage: Usage) -> None:
        self.model, self.task, self.usage = model, task, usage
        self.model_name = task.options.get("adapter", model.name)

    def begin(self) -> str:
        return ""

    @abstractmethod
    def write(self, piece: Piece) -> str:
        """This runs for every token of every stream, so its usual case only fills in prepared text."""

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def fail(self, error: ApiError) -> str:
        """In place of `end`."""

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Object: ...


class ModelBody(Body):
    model: str | None = None


class QueryBody(ModelBody):
    """A request that the engine has no part in."""

    @abstractmethod
    def answer(self, model: Model) -> Object: ...


class GenerationBody(ModelBody):
    """The options that the server itself reads have types here. `Generator` checks the rest."""

    ignored = frozenset({"user", "metadata", "service_tier"})
    passed_on = frozenset(Options.__annotations__) - {
        *CHAT_OPTIONS,
        *TOOL_OPTIONS,
        "top_logprobs",
        "prompt_logprobs",
        "adapter",
    }

    stream: bool = False
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    ignore_eos: bool = False
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    max_new_tokens: Count | None = None
    num_beams: Count | None = None
    num_return_sequences: Annotated[int, Field(ge=1, le=1)] | None = None
    stop_strings: Stop | None = None

    def task(self) -> Task:
        task = self.translate()
        for name in (
            "temperature",
            "top_p",
            "frequency_penalty",
            "max_new_tokens",
            "num_beams",
            "num_return_sequences",
        ):
            task.set(name, getattr(self, name))
        for name, value in (self.model_extra or {}).items():
            task.set(name, value)
        task.set("top_k", self.top_k and max(self.top_k, 0))  # vLLM's clients send -1 for no limit
        task.set("seed", self.seed and self.seed % 2**64)
        task.set("output_presence_penalty", self.presence_penalty, "presence_penalty")
        task.set("min_new_tokens", self.min_tokens, "min_tokens")
        task.set("eos_token_id", [] if self.ignore_eos else None, "ignore_eos")
        set_stop(task, self.stop_strings, "stop_strings")
        if task.options.get("sentences") and (task.stop or task.choices > 1):
            raise ApiError("sentences conflicts with stop strings and with several choices", "sentences")
        task.check_limits()
        return task

    @abstractmethod
    def translate(self) -> Task:
        """The prompts, with the options that the protocol's own fields set."""

    @abstractmethod
    def writer(self, model: Model, task: Task, usage: Usage) -> Writer: ...


def set_stop(task: Task, stop: str | list[str] | None, field: str) -> None:
    task.set("stop_strings", [stop] if isinstance(stop, str) else stop or None, field)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
