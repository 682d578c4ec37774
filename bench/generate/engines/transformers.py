"""transformers on PyTorch's CPU kernels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.generate.engines import Engine, Request, serve_in_static_batches


class _Streamer:
    def __init__(self, on_token: Callable[[int], None]) -> None:
        self._on_token = on_token

    def put(self, ids: torch.Tensor) -> None:
        if ids.dim() == 1:  # The prompt comes first, with a batch dimension.
            self._on_token(int(ids))

    def end(self) -> None:
        pass


class Runner(Engine):
    def __init__(self, checkpoint: Path, weights: str, mode: str, threads: int) -> None:
        torch.set_num_threads(threads)
        dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[weights]
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        self._model.generation_config.eos_token_id = None

    def describe(self) -> str:
        capability = torch.backends.cpu.get_cpu_capability()
        return f"transformers {transformers.__version__} on PyTorch {torch.__version__} ({capability})"

    def stream(self, request: Request, on_token: Callable[[int], None]) -> None:
        self._generate([request], _Streamer(on_token))

    def serve(self, requests: list[Request]) -> list[list[int]]:
        return serve_in_static_batches(requests, lambda request: request.new_tokens, self._generate)

    @torch.inference_mode()
    def _generate(self, requests: list[Request], streamer: _Streamer | None = None) -> list[list[int]]:
        width = max(len(request.prompt) for request in requests)
        ids = torch.tensor([[-1] * (width - len(request.prompt)) + request.prompt for request in requests])
        output = self._model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(request.new_tokens for request in requests),
            do_sample=False,
            streamer=streamer,
        )
        return list(output[:, width:].tolist())
