"""Quantised models, made by each side's own tools at their defaults."""

import subprocess
from pathlib import Path

from bench import cpu
from bench.paths import PLAIT_PYTHON, cached
from bench.serve.servers import PEERS

PROGRAMS = PEERS / "llama.cpp/bin"
BINDING = PEERS / "llama-cpp-python"
IMPORTANCE_CHUNKS = 16  # Of 512 tokens.


def gguf(checkpoint: Path, kind: str, importance_text: Path | None = None) -> Path:
    def fill(place: Path) -> None:
        out = place / "model.gguf"
        if kind == "bf16":
            converter = BINDING / "vendor/llama.cpp/convert_hf_to_gguf.py"
            _run(PLAIT_PYTHON, converter, checkpoint, "--outtype", "bf16", "--outfile", out)
            return
        options: list[str | Path] = []
        if importance_text:
            options = ["--imatrix", matrix := place / "imatrix.gguf"]
            settings = f"--chunks {IMPORTANCE_CHUNKS} -t {cpu.physical_cores()} --no-ppl".split()
            model = gguf(checkpoint, "Q8_0")
            _run(PROGRAMS / "llama-imatrix", "-m", model, "-f", importance_text, "-o", matrix, *settings)
        _run(PROGRAMS / "llama-quantize", *options, gguf(checkpoint, "bf16"), out, kind)

    name = f"{checkpoint.name}-{kind}" + (f"-{importance_text.stem}" if importance_text else "")
    return cached(PEERS / "models" / name, fill) / "model.gguf"


def calibrated(checkpoint: Path, bits: float) -> Path:
    def fill(place: Path) -> None:
        _run(PLAIT_PYTHON, "-m", "plait", "quantize", checkpoint, "--out", place, "--bits", str(bits))

    return cached(PEERS / "models" / f"{checkpoint.name}-plait-{bits:g}", fill)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True)
