"""llama.cpp through its C interface, with continuous batching as in its server."""

import ctypes
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from bench.cpu import has_flag
from bench.generate.engines import BATCH_SIZE, Engine, Request
from bench.paths import HOME, cached

CONVERTER = HOME / "llama-cpp-python" / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
FILE_TYPES = {
    "f32": llama_cpp.LLAMA_FTYPE_ALL_F32,
    "f16": llama_cpp.LLAMA_FTYPE_MOSTLY_F16,
    "Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}
# What llama.cpp's system information calls each vector extension, by its name in /proc/cpuinfo.
EXTENSIONS = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
}
MAX_STEP_TOKENS = 1024
STREAM_POSITIONS, REQUEST_POSITIONS = 1024, 256


def convert(checkpoint: Path, weights: str) -> Path:
    def fill(folder: Path) -> None:
        out = folder / "model.gguf"
        if weights == "bf16":
            subprocess.run([sys.executable, CONVERTER, checkpoint, "--outtype", "bf16", "--outfile", out], check=True)
            return
        params = llama_cpp.llama_model_quantize_default_params()  # As llama-quantize has them.
        params.ftype = FILE_TYPES[weights]
        if llama_cpp.llama_model_quantize(bytes(convert(checkpoint, "bf16")), bytes(out), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not convert {checkpoint} to {weights}")

    return cached(checkpoint.parent / f"llama-cpp-{weights}", fill) / "model.gguf"


@dataclass
class _Sequence:
    index: int
    pending: list[int]
    remaining: int
    position: int = 0


class Runner(Engine):
    def __init__(self, checkpoint: Path, weights: str, mode: str, threads: int) -> None:
        llama_cpp.llama_backend_init()
        self._system = llama_cpp.llama_print_system_info().decode().strip(" |")
        for flag, name in EXTENSIONS.items():
            if has_flag(flag) and f"{name} = 1" not in self._system:
                raise RuntimeError(f"llama.cpp was built without {name}, which this CPU has: {self._system}")
        params = llama_cpp.llama_model_default_params()  # Maps the file, and repacks weights where that is faster.
        self._model = llama_cpp.llama_model_load_from_file(bytes(convert(checkpoint, weights)), params)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(MAX_STEP_TOKENS, 0, 1)
        self._mode, self._threads = mode, threads
        self._contexts: dict[int, Any] = {}

    def describe(self) -> str:
        return f"llama-cpp-python {llama_cpp.__version__} ({self._system})"

    def stream(self, request: Request, on_token: Callable[[int], None]) -> None:
        for _, token in self._generate([request], slots=1):
            on_token(token)

    def serve(self, requests: list[Request]) -> list[list[int]]:
        outputs: list[list[int]] = [[] for _ in requests]
        for index, token in self._generate(requests, slots=BATCH_SIZE):
            outputs[index].append(token)
        return outputs

    def log_probs(self, ids: list[int]) -> list[float]:
        context = self._empty_context(slots=1)
        self._batch.n_tokens = 0
        for position, token in enumerate(ids):
            self._add(token, position, slot=0, wants_logits=True)
        self._decode(context)
        rows = (self._logits(context, row).astype(np.float64) for row in range(len(ids) - 1))
        return [
            float(row[token] - row.max() - np.log(np.exp(row - row.max()).sum()))
            for row, token in zip(rows, ids[1:], strict=True)
        ]

    def _generate(self, requests: list[Request], slots: int) -> Iterator[tuple[int, int]]:
        """Yields (request index, token). New prompts join the same step as the running sequences' next tokens."""
        context = self._empty_context(slots)
        waiting = deque(_Sequence(index, *request) for index, request in enumerate(requests))
        running: dict[int, _Sequence] = {}
        while waiting or running:
            for slot in range(slots):
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
            self._batch.n_tokens = 0
            last_rows = {slot: self._add_pending(running[slot], slot) for slot in sorted(running)}
            self._decode(context)
            for slot, row in last_rows.items():
                sequence = running[slot]
                sequence.pending = [int(self._logits(context, row).argmax())]
                sequence.remaining -= 1
                yield sequence.index, sequence.pending[0]
                if sequence.remaining == 0:
                    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), slot, -1, -1)
                    del running[slot]

    def _empty_context(self, slots: int) -> Any:
        if slots not in self._contexts:
            params = llama_cpp.llama_context_default_params()
            params.n_ctx = STREAM_POSITIONS if slots == 1 else slots * REQUEST_POSITIONS
            params.n_seq_max = slots
            params.n_batch = MAX_STEP_TOKENS
            params.n_threads = params.n_threads_batch = self._threads
            # With a cache for each sequence, a ragged step is split into several passes over the weights.
            params.kv_unified = True
            params.flash_attn_type = {
                "flash attention": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
                "plain attention": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
            }[self._mode]
            self._contexts[slots] = llama_cpp.llama_init_from_model(self._model, params)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._contexts[slots]), False)
        return self._contexts[slots]

    def _add_pending(self, sequence: _Sequence, slot: int) -> int:
        """Returns the row of the sequence's last token."""
        for count, token in enumerate(sequence.pending, 1):
            self._add(token, sequence.position, slot, wants_logits=count == len(sequence.pending))
            sequence.position += 1
        return int(self._batch.n_tokens) - 1

    def _add(self, token: int, position: int, slot: int, wants_logits: bool) -> None:
        batch, row = self._batch, self._batch.n_tokens
        assert row < MAX_STEP_TOKENS
        batch.token[row], batch.pos[row], batch.logits[row] = token, position, wants_logits
        batch.n_seq_id[row], batch.seq_id[row][0] = 1, slot
        batch.n_tokens += 1

    def _decode(self, context: Any) -> None:
        if status := llama_cpp.llama_decode(context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _logits(self, context: Any, row: int) -> Any:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, row), (self._vocabulary,))
