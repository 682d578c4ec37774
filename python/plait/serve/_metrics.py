"""What `/metrics` reports."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from plait.serve._model import Job, Model

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    """The engine's own counts are read when asked for, and a request's are added once, at its end."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._requests = Counter("plait_requests", "Requests that reached the engine.", registry=registry)
        self._prompt = Counter("plait_prompt_tokens", "Tokens of prompts.", registry=registry)
        self._output = Counter("plait_output_tokens", "Tokens of replies.", registry=registry)
        self._first_token = Histogram(
            "plait_time_to_first_token_seconds", "From a request's arrival.", buckets=_SECONDS, registry=registry
        )
        self._later_tokens = Histogram(
            "plait_time_per_output_token_seconds", "A request's mean.", buckets=_SECONDS, registry=registry
        )

    def record(self, job: Job, arrival: float) -> None:
        self._requests.inc()
        self._prompt.inc(job.usage.prompt)
        self._output.inc(job.usage.output)
        if job.first_token_time is not None:
            self._first_token.observe(job.first_token_time - arrival)
            if (steps := job.usage.output / job.choices - 1) > 0:
                self._later_tokens.observe((time.monotonic() - job.first_token_time) / steps)

    def collect(self) -> Iterator[Metric]:
        stats = self._model.stats()
        yield GaugeMetricFamily("plait_running_sequences", "Sequences in the batch.", stats.running_sequences)
        yield GaugeMetricFamily("plait_waiting_sequences", "Sequences in the queue.", stats.waiting_sequences)
        yield GaugeMetricFamily("plait_kv_used_bytes", "KV cache that sequences hold.", stats.kv_bytes)
        yield GaugeMetricFamily("plait_kv_budget_bytes", "The KV cache's budget.", self._model.info.kv_memory)
        yield CounterMetricFamily("plait_reused_tokens", "Tokens found in the prefix cache.", stats.reused_tokens)
        yield CounterMetricFamily("plait_computed_tokens", "Tokens run through the model.", stats.computed_tokens)
        yield CounterMetricFamily("plait_guessed_tokens", "Guesses that steps verified.", stats.guessed_tokens)
        yield CounterMetricFamily("plait_accepted_tokens", "Guesses that were right.", stats.accepted_tokens)
        yield CounterMetricFamily("plait_preemptions", "Sequences set aside for lack of KV cache.", stats.preemptions)

    def text(self) -> bytes:
        return generate_latest(self._registry)
