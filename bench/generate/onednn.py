"""oneDNN's bare matmul on the shapes of one layer, with packed weights that stay in cache if they fit."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import torch

from bench import cpu

ROWS = 512
SECONDS = 0.4

Matmul = Callable[[], object]


class BareMatmul:
    def __init__(self, checkpoint: Path, width: str, threads: int) -> None:
        torch.set_num_threads(threads)
        config = json.loads((checkpoint / "config.json").read_bytes())
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        shapes = [(hidden + 2 * kv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]
        self._operations = 2 * ROWS * sum(outputs * inputs for outputs, inputs in shapes)
        if width == "bf16":
            dtypes = [torch.float32, torch.bfloat16] if cpu.has_bf16() else [torch.float32]
            self._layers = [[_float_matmul(*shape, dtype) for shape in shapes] for dtype in dtypes]
        else:
            self._layers = [[_int8_matmul(*shape) for shape in shapes]]

    def rate(self) -> float:
        """Operations a second, in the fastest type that holds the width."""
        return float(max(self._operations / _seconds(layer) for layer in self._layers))


def _seconds(layer: list[Matmul]) -> float:
    for matmul in layer:
        matmul()
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        for matmul in layer:
            matmul()
        runs += 1
    return elapsed / runs


def _float_matmul(outputs: int, inputs: int, dtype: torch.dtype) -> Matmul:
    x = torch.randn(ROWS, inputs, dtype=dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(torch.randn(outputs, inputs, dtype=dtype), ROWS)
    return lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def _int8_matmul(outputs: int, inputs: int) -> Matmul:
    x = torch.randint(0, 128, (ROWS, inputs), dtype=torch.uint8)
    weight = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(weight, [ROWS, inputs])
    scales, zeros = torch.ones(outputs), torch.zeros(outputs, dtype=torch.int64)
    return lambda: torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
