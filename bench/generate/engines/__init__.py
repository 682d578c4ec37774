"""What every engine offers the benchmark. Each module here is imported in a worker of its own."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

BATCH_SIZE = 16


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


class Engine(ABC):
    """Decodes greedily, and yields exactly the number of tokens asked for, whether or not one of them is EOS."""

    @abstractmethod
    def describe(self) -> str:
        """The version, and what the engine says of the kernels it chose."""

    @abstractmethod
    def stream(self, request: Request, on_token: Callable[[int], None]) -> None:
        """Runs one request alone, and reports each token as soon as it is known."""

    @abstractmethod
    def serve(self, requests: list[Request]) -> list[list[int]]:
        """Runs all requests, at most `BATCH_SIZE` at a time, and returns their new tokens in order."""

    def timed_stream(self, request: Request) -> tuple[list[int], list[float]]:
        """The new tokens, and the seconds from the start to each."""
        tokens: list[int] = []
        times: list[float] = []

        def record(token: int) -> None:
            times.append(time.perf_counter() - start)
            tokens.append(token)

        start = time.perf_counter()
        self.stream(request, record)
        _check_lengths([request], [tokens])
        return tokens, times

    def timed_serve(self, requests: list[Request]) -> tuple[list[list[int]], float]:
        start = time.perf_counter()
        outputs = self.serve(requests)
        seconds = time.perf_counter() - start
        _check_lengths(requests, outputs)
        return outputs, seconds


def serve_in_static_batches(
    requests: list[Request], key: Callable[[Request], int], run: Callable[[list[Request]], list[list[int]]]
) -> list[list[int]]:
    """For engines that cannot refill a running batch: requests with a similar `key` go together, to waste least."""
    order = sorted(range(len(requests)), key=lambda index: key(requests[index]))
    outputs: dict[int, list[int]] = {}
    for first in range(0, len(order), BATCH_SIZE):
        batch = order[first : first + BATCH_SIZE]
        outputs.update(zip(batch, run([requests[index] for index in batch]), strict=True))
    return [outputs[index][: request.new_tokens] for index, request in enumerate(requests)]


def _check_lengths(requests: list[Request], outputs: list[list[int]]) -> None:
    expected, got = [request.new_tokens for request in requests], [len(output) for output in outputs]
    if got != expected:
        raise RuntimeError(f"expected outputs of {expected} tokens, got {got}")
