"""Plait, run by the project's own environment, which need not have NumPy or PyTorch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import plait
from bench.generate.engines import BATCH_SIZE, Engine, Request

GREEDY: dict[str, Any] = {"do_sample": False, "eos_token_id": []}


class Runner(Engine):
    def __init__(self, checkpoint: Path, weights: str, mode: str, threads: int) -> None:
        weights, _, kv = weights.partition(", KV in ")
        self._generator = plait.Generator(
            checkpoint, weight_dtype=weights, kv_dtype=kv or "auto", threads=threads, max_batch_size=BATCH_SIZE
        )

    def describe(self) -> str:
        return f"Plait {plait.__version__}"

    def stream(self, request: Request, on_token: Callable[[int], None]) -> None:
        for piece in self._generator.submit(request.prompt, max_new_tokens=request.new_tokens, **GREEDY):
            for token in piece.tokens:
                on_token(token)

    def serve(self, requests: list[Request]) -> list[list[int]]:
        submitted = [self._generator.submit(prompt, max_new_tokens=count, **GREEDY) for prompt, count in requests]
        return [list(request.result().tokens) for request in submitted]

    def log_probs(self, ids: list[int]) -> list[float]:
        return list(self._generator.log_probs([ids])[0])

    def sizes(self) -> dict[str, int]:
        names = ("weight_bytes", "step_bytes", "layer_weights", "kv_bytes_per_token")
        sizes = {name: getattr(self._generator.info, name) for name in names}
        return sizes | {"peak_kv_bytes": self._generator.stats().peak_kv_bytes}
