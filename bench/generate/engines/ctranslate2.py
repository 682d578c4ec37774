"""CTranslate2, which packs its weights for MKL by default, and has no int4 on a CPU."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctranslate2

from bench.generate.engines import Engine, Request, serve_in_static_batches
from bench.paths import cached


def convert(checkpoint: Path, weights: str) -> Path:
    def fill(folder: Path) -> None:
        converter = Path(sys.executable).with_name("ct2-transformers-converter")
        options = ["--quantization", weights, "--force"]
        subprocess.run([converter, "--model", checkpoint, "--output_dir", folder, *options], check=True)

    return cached(checkpoint.parent / f"ctranslate2-{weights}", fill)


class Runner(Engine):
    def __init__(self, checkpoint: Path, weights: str, mode: str, threads: int) -> None:
        folder = convert(checkpoint, weights)
        self._generator = ctranslate2.Generator(str(folder), compute_type=weights, intra_threads=threads)
        self._vocabulary = json.loads((folder / "vocabulary.json").read_bytes())

    def describe(self) -> str:
        return f"CTranslate2 {ctranslate2.__version__}"

    def stream(self, request: Request, on_token: Callable[[int], None]) -> None:
        self._generate([request], lambda step: on_token(step.token_id))

    def serve(self, requests: list[Request]) -> list[list[int]]:
        # Past the shortest prompt of a batch, it feeds the others one token at a time.
        return serve_in_static_batches(requests, lambda request: len(request.prompt), self._run_batch)

    def _run_batch(self, requests: list[Request]) -> list[list[int]]:
        outputs: list[list[int]] = [[] for _ in requests]

        def is_finished(step: Any) -> bool:
            """A finished sequence leaves the batch."""
            index: int = step.batch_id
            outputs[index].append(step.token_id)
            return len(outputs[index]) == requests[index].new_tokens

        self._generate(requests, is_finished)
        return outputs

    def _generate(self, requests: list[Request], callback: Callable[[Any], bool | None]) -> None:
        self._generator.generate_batch(
            [[self._vocabulary[token] for token in request.prompt] for request in requests],
            max_length=max(request.new_tokens for request in requests),
            end_token=[],
            include_prompt_in_result=False,
            callback=callback,
        )
