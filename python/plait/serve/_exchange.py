"""One request for generation, from its body to its last byte or to the client's leaving."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plait.serve import _limits
from plait.serve._errors import ApiError, as_api_error
from plait.serve._json import json_response
from plait.serve._metrics import Metrics
from plait.serve._model import Job, Model
from plait.serve._protocols.base import GenerationBody, Writer
from plait.serve._task import Task

_Result = TypeVar("_Result")

_THREADS = 32  # So many heavy prompts or schemas must come at once before a light one has to wait.
_LOOP_TOKENS = 64  # The most that are written on the event loop. An echo or a slow reader has more at once.
_COMMENT_SECONDS = 1
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]


class Service:
    """What all exchanges share."""

    def __init__(self, model: Model) -> None:
        self.model, self.metrics = model, Metrics(model)
        self.threads = ThreadPoolExecutor(_THREADS)
        self._held_sequences = 0

    async def in_thread(self, work: Callable[[], _Result]) -> _Result:
        """For all work that grows with a request, so that streams go on meanwhile."""
        return await asyncio.wrap_future(self.threads.submit(work))

    @contextmanager
    def holding(self, sequences: int) -> Iterator[None]:
        if self._held_sequences + sequences > _limits.HELD_SEQUENCES:
            raise ApiError(f"the queue is full: it holds {_limits.HELD_SEQUENCES} sequences", status=429)
        self._held_sequences += sequences
        try:
            yield
        finally:
            self._held_sequences -= sequences


class Exchange(Response):
    """A response that does the work as it is sent."""

    def __init__(self, service: Service, protocol: type[GenerationBody], raw: bytes) -> None:
        super().__init__()
        self._service, self._protocol, self._raw = service, protocol, raw
        self._arrival = time.monotonic()
        self._is_streaming = False
        self._has_written = False  # since the last look for a silence

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.ensure_future(self._answer(scope, receive, send))
        departure = asyncio.ensure_future(receive())  # The body has been read, so no other message can come.
        tasks = (answer, departure)
        try:
            while not (await asyncio.wait(tasks, timeout=_COMMENT_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                if self._is_streaming and not self._has_written:
                    await send({"type": "http.response.body", "body": b": waiting\n\n", "more_body": True})
                self._has_written = False
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        try:
            with ExitStack() as cleanup:
                cleanup.enter_context(service.holding(1))
                body, task = await service.in_thread(self._translate)
                cleanup.enter_context(service.holding(task.sequences - 1))
                starting = service.threads.submit(service.model.start, task)
                cleanup.callback(starting.add_done_callback, _cancel_job)  # The client may leave before there is one.
                job = await asyncio.wrap_future(starting)
                cleanup.callback(service.metrics.record, job, self._arrival)
                writer = body.writer(service.model, task, job.usage)
                if body.stream:
                    return await self._stream(job, writer, send)
                await job.wait()
                response = await service.in_thread(lambda: json_response(writer.whole(job.whole())))
        except Exception as error:
            response = as_api_error(error).response(scope["path"])
        await response(scope, receive, send)

    def _translate(self) -> tuple[GenerationBody, Task]:
        body, self._raw = self._protocol.parse(self._raw), b""
        self._service.model.check_name(body.model)
        task = body.task()
        task.set("adapter", body.model if body.model in self._service.model.adapters else None, "model")
        return body, task

    async def _stream(self, job: Job, writer: Writer, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True
        try:
            if text := writer.begin():
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            async for pieces in job.stream():
                is_large = sum(len(piece.tokens) for piece in pieces) > _LOOP_TOKENS
                texts = map(writer.write, pieces)
                if text := await self._service.in_thread(partial("".join, texts)) if is_large else "".join(texts):
                    self._has_written = True
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                # While the engine keeps ahead, nothing else here suspends, so no other client or departure is seen.
                await asyncio.sleep(0)
            text = writer.end()
        except Exception as error:
            text = writer.fail(as_api_error(error))
        self._is_streaming = False
        await send({"type": "http.response.body", "body": text.encode()})


def _cancel_job(starting: Future[Job]) -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().cancel()
