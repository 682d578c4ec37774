"""What is timed. A work draws its requests once a round, and every side runs the same ones."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from bench.generate.engines import BATCH_SIZE, Request
from bench.generate.models import VOCABULARY
from bench.worker import Worker

SHORT_PROMPT, LONG_PROMPT, DECODE_STEPS = 36, 512, 32
SHORT_CONTEXT, LONG_CONTEXT = SHORT_PROMPT + DECODE_STEPS // 2, LONG_PROMPT + DECODE_STEPS // 2  # 52 and 528
_lengths = Random(0)
MIXED_LENGTHS = [(_lengths.randint(4, 32), _lengths.randint(4, 32)) for _ in range(64)]

Figures = dict[str, float]


@dataclass(frozen=True)
class Metric:
    title: str
    work: str
    unit: str = "tokens/s"

    def merit(self, value: float) -> float:
        """More is better."""
        return 1 / value if self.unit == "s" else value


METRICS = {
    "decode": Metric(f"Decode, context {SHORT_CONTEXT}", "decode"),
    "long decode": Metric(f"Decode, context {LONG_CONTEXT}", "prefill"),
    "prefill": Metric(f"Prefill of {LONG_PROMPT}", "prefill"),
    "requests": Metric(f"{len(MIXED_LENGTHS)} requests, {BATCH_SIZE} at a time", "requests"),
    "launch": Metric("Launch to first token", "launch", unit="s"),
}


@dataclass(frozen=True)
class Work:
    lengths: list[tuple[int, int]]  # Of each request's prompt and output.
    measure: Callable[[Worker, list[Request]], Figures]
    limits: tuple[str, ...] = ()
    fresh_process: bool = False

    def draw(self, random: Random) -> list[Request]:
        """Fresh prompts, so that no cache of prefixes helps."""
        return [Request(random.choices(range(VOCABULARY), k=prompt), output) for prompt, output in self.lengths]


def _decode_rate(times: list[float]) -> float:
    """Leaves out the last token, whose report alone does not wait for a core that the engine is using."""
    return (len(times) - 2) / (times[-2] - times[0])


def _decode(worker: Worker, requests: list[Request]) -> Figures:
    _, times = worker.call("timed_stream", *requests)
    return {"decode": _decode_rate(times)}


def _prefill(worker: Worker, requests: list[Request]) -> Figures:
    _, times = worker.call("timed_stream", *requests)
    return {"prefill": LONG_PROMPT / times[0], "long decode": _decode_rate(times)}


def _requests(worker: Worker, requests: list[Request]) -> Figures:
    _, seconds = worker.call("timed_serve", requests)
    return {"requests": sum(request.new_tokens for request in requests) / seconds}


def _launch(worker: Worker, requests: list[Request]) -> Figures:
    """From starting Python, with the model already converted and its files recently read."""
    worker.call("timed_stream", *requests)
    return {"launch": time.perf_counter() - worker.launched_at}


WORKS = {
    "decode": Work([(SHORT_PROMPT, 1 + DECODE_STEPS)], _decode, ("bandwidth",)),
    "prefill": Work([(LONG_PROMPT, 1 + DECODE_STEPS)], _prefill, ("bandwidth", "peak", "onednn")),
    "requests": Work(MIXED_LENGTHS, _requests, ("onednn",)),
    "launch": Work([(SHORT_PROMPT, 1)], _launch, fresh_process=True),
}
