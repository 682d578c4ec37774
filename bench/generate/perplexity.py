"""What quantising costs: SmolLM2's perplexity on the same windows of text, in Plait and in llama.cpp."""

import json
import logging
import math
from pathlib import Path
from statistics import fmean

from bench.generate.models import SMALL, checkpoint, windows
from bench.generate.sides import PLAIT, Side
from bench.worker import BenchError

WINDOWS, WINDOW_TOKENS = 16, 512
# Each engine's first format is the one that its others are compared with.
FORMATS = {PLAIT: ("f32", "bf16", "int8", "int4", "f32, KV in int8"), "llama_cpp": ("f32", "Q8_0", "Q4_0")}

Perplexities = dict[str, dict[str, float]]

log = logging.getLogger(__name__)


def measure(engines: list[str], text: str, threads: int) -> Perplexities:
    """Each window starts from an empty context, and all its tokens but the first are scored."""
    batch = windows(text, WINDOWS, WINDOW_TOKENS)
    if not batch:
        raise BenchError(f"perplexity needs a text of at least {WINDOW_TOKENS} tokens")
    perplexities: Perplexities = {}
    for engine in filter(engines.__contains__, FORMATS):
        for weights in FORMATS[engine]:
            side = Side(engine, weights, "" if engine == PLAIT else "flash attention")
            side.convert(checkpoint(SMALL))
            with side.start(checkpoint(SMALL), threads) as worker:
                perplexity = math.exp(-fmean(score for ids in batch for score in worker.call("log_probs", ids)))
            log.info("%s: perplexity %.4f", side, perplexity)
            perplexities.setdefault(engine, {})[weights] = perplexity
    return perplexities


def save(folder: Path, perplexities: Perplexities) -> None:
    (folder / "perplexity.json").write_text(json.dumps(perplexities, indent=1))


def load(folder: Path) -> Perplexities:
    path = folder / "perplexity.json"
    return json.loads(path.read_bytes()) if path.exists() else {}
