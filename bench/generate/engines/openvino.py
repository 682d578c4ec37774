"""OpenVINO GenAI. Unless its mode says otherwise, it chooses the precision of activations and the KV cache."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from bench.cpu import has_bf16
from bench.generate.engines import BATCH_SIZE, Engine, Request
from bench.paths import HOME, cached

GRAPH = "openvino_model.xml"


def convert(checkpoint: Path, weights: str) -> Path:
    def export(folder: Path) -> None:
        command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
        options = ["--task", "text-generation-with-past", "--weight-format", "fp16", "--disable-convert-tokenizer"]
        environment = os.environ | {"PYTHONPATH": str(HOME / "exporter")}
        subprocess.run([*command, *options, "--model", checkpoint, folder], check=True, env=environment)

    def compress(folder: Path) -> None:
        import nncf

        source = convert(checkpoint, "16-bit")
        model = openvino.Core().read_model(source / GRAPH)
        if weights == "int8":
            model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
        else:
            # Symmetric is its faster int4. The usual groups of 128 do not divide SmolLM2's width.
            fallback = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
            mode = nncf.CompressWeightsMode.INT4_SYM
            model = nncf.compress_weights(model, mode=mode, group_size=128, advanced_parameters=fallback)
        openvino.save_model(model, folder / GRAPH, compress_to_fp16=False)
        shutil.copy(source / "config.json", folder)

    return cached(checkpoint.parent / f"openvino-{weights}", export if weights == "16-bit" else compress)


class _Streamer(genai.StreamerBase):
    def __init__(self, on_token: Callable[[int], None]) -> None:
        super().__init__()
        self._on_token = on_token

    def write(self, tokens: int | list[int]) -> Any:
        for token in tokens if isinstance(tokens, list) else [tokens]:
            self._on_token(token)
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class Runner(Engine):
    def __init__(self, checkpoint: Path, weights: str, mode: str, threads: int) -> None:
        folder = convert(checkpoint, weights)
        properties: dict[str, object] = {"INFERENCE_NUM_THREADS": threads}
        if "16-bit KV" in mode:
            properties["KV_CACHE_PRECISION"] = "bf16" if has_bf16() else "f16"
        if "float activations" in mode:
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
        if mode == "stateful":
            self._pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **properties)
        else:
            scheduler = genai.SchedulerConfig()
            scheduler.max_num_seqs = BATCH_SIZE
            scheduler.max_num_batched_tokens = 1024
            scheduler.enable_prefix_caching = False
            self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._stateful = mode == "stateful"

    def describe(self) -> str:
        return f"OpenVINO GenAI {genai.__version__}"

    def stream(self, request: Request, on_token: Callable[[int], None]) -> None:
        if self._stateful:
            self._pipeline.generate(_ids(request), _config(request), _Streamer(on_token))
            return
        handle = self._pipeline.add_request(0, _ids(request), _config(request))
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            while handle.can_read():
                for token in handle.read()[0].generated_ids:
                    on_token(token)

    def serve(self, requests: list[Request]) -> list[list[int]]:
        """Admits requests here, so that the limit holds however the scheduler fills a step."""
        handles: list[Any] = []
        while len(handles) < len(requests) or self._pipeline.has_non_finished_requests():
            running = sum(handle.get_status() == genai.GenerationStatus.RUNNING for handle in handles)
            for request in requests[len(handles) :][: BATCH_SIZE - running]:
                handles.append(self._pipeline.add_request(len(handles), _ids(request), _config(request)))
            self._pipeline.step()
        return [handle.read_all()[0].generated_ids for handle in handles]


def _ids(request: Request) -> Any:
    return openvino.Tensor(np.array([request.prompt], dtype=np.int64))


def _config(request: Request) -> Any:
    return genai.GenerationConfig(max_new_tokens=request.new_tokens, ignore_eos=True)
