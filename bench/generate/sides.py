"""Who takes part: each engine, in every setting that may be its best on this CPU."""

from dataclasses import dataclass
from pathlib import Path

from bench import cpu
from bench.paths import PEER_PYTHON, PLAIT_PYTHON
from bench.worker import Worker

PLAIT = "plait"
ENGINES = {
    PLAIT: "Plait",
    "llama_cpp": "llama.cpp",
    "openvino": "OpenVINO GenAI",
    "ctranslate2": "CTranslate2",
    "transformers": "transformers",
}
WIDTHS = ("bf16", "int8", "int4")


@dataclass(frozen=True)
class Side:
    engine: str
    weights: str
    mode: str = ""

    @property
    def setting(self) -> str:
        return f"{self.weights}, {self.mode}" if self.mode else self.weights

    @property
    def batches(self) -> bool:
        """OpenVINO's stateful pipeline is for single streams."""
        return self.mode != "stateful"

    def narrowest(self, width: str) -> str:
        """The fewest bits in which it keeps anything. OpenVINO's KV cache has 8 by default."""
        return "int8" if width == "bf16" and self.engine == "openvino" and "16-bit KV" not in self.mode else width

    def __str__(self) -> str:
        return f"{ENGINES[self.engine]} ({self.setting})"

    def convert(self, checkpoint: Path) -> None:
        """Converts in a process of its own, so that none of the memory it takes counts against the engine."""
        if self.engine not in (PLAIT, "transformers"):
            with self._worker("convert", checkpoint, self.weights):
                pass

    def start(self, checkpoint: Path, threads: int) -> Worker:
        return self._worker("Runner", checkpoint, self.weights, self.mode, threads)

    def _worker(self, attribute: str, *args: object) -> Worker:
        python = PLAIT_PYTHON if self.engine == PLAIT else PEER_PYTHON
        return Worker(python, f"bench.generate.engines.{self.engine}:{attribute}", *args)


def sides(width: str) -> list[Side]:
    # Without bf16 instructions bf16 is emulated, so llama.cpp runs f16 and PyTorch f32.
    gguf = {"bf16": ["bf16", "f16"] if cpu.has_bf16() else ["f16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}[width]
    torch = {"bf16": ["bf16" if cpu.has_bf16() else "f32"]}.get(width, [])
    # CTranslate2 has no 16-bit floats on a CPU, and its int16 fails the agreement check on SmolLM2.
    ctranslate2 = {"bf16": ["float32"], "int8": ["int8"]}.get(width, [])
    openvino = ["stateful", "paged", "paged, 16-bit KV"]
    if width != "bf16":
        openvino.append("paged, 16-bit KV, float activations")
    return [
        Side(PLAIT, width),
        *(Side("llama_cpp", weights, mode) for weights in gguf for mode in ("flash attention", "plain attention")),
        *(Side("openvino", "16-bit" if width == "bf16" else width, mode) for mode in openvino),
        *(Side("ctranslate2", weights) for weights in ctranslate2),
        *(Side("transformers", weights) for weights in torch),
    ]
