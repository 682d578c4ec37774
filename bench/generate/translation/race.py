"""Times every side on the same sentences, in turns, and compares what they wrote."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from statistics import mean, median

from bench.generate.translation import models
from bench.paths import PEER_PYTHON, PLAIT_PYTHON
from bench.worker import BenchError, Worker

ENGINES = {"plait": "Plait", "ctranslate2": "CTranslate2", "transformers": "Transformers"}
BEHIND_SETTING = 1.15  # A setting this much slower than its engine's best is not timed again.
LEAST_LIKENESS = 0.9  # Of an f32 side's output to the first side's.

log = logging.getLogger(__name__)


@dataclass
class Side:
    engine: str
    weights: str
    batch: int  # Sentences.
    workers: int = 1  # Batches at a time, which share the threads.

    version: str = ""
    rates: list[float] = field(default_factory=list)  # Sentences a second.
    peak_memory: int = 0
    # Against the reference's f32 output, or for int8, its own engine's:
    identical: float = 0
    likeness: float = 0

    @property
    def setting(self) -> str:
        return f"{self.workers} batches of {self.batch} at a time" if self.workers > 1 else f"batch of {self.batch}"


def lineup(engines: list[str], threads: int) -> list[Side]:
    """The reference first, and f32 before int8."""
    sides = [Side("transformers", "f32", 32)]
    for weights in ("f32", "int8"):
        sides.append(Side("plait", weights, 16))
        sides += [
            Side("ctranslate2", weights, batch, workers) for batch in (16, 32) for workers in sorted({1, threads})
        ]
    return [side for side in sides if side.engine in engines]


def run(model: str, sides: list[Side], threads: int, repeats: int) -> list[Side]:
    """Fills in the sides' figures."""
    sentences, checkpoint = models.sentences(model), models.checkpoint(model)
    outputs: dict[tuple[str, str], list[list[int]]] = {}
    with ExitStack() as stack:
        contenders = []
        for side in sides:
            python = PLAIT_PYTHON if side.engine == "plait" else PEER_PYTHON
            target = f"{__package__}.engines:{ENGINES[side.engine]}"
            worker = stack.enter_context(
                Worker(python, target, checkpoint, side.weights, threads, side.batch, side.workers)
            )
            worker.call("timed", sentences[:2])
            side.version = worker.call("describe")
            contenders.append((side, worker))
        for turn in range(repeats):
            for side, worker in contenders[:: -1 if turn % 2 else 1]:
                written, seconds = worker.call("timed", sentences)
                worker.wait_until_idle()
                side.rates.append(len(sentences) / seconds)
                side.peak_memory = worker.peak_memory()
                log.info("%s %s, %s: %.2f sentences/s", side.engine, side.weights, side.setting, side.rates[-1])
                outputs.setdefault((side.engine, side.weights), written)
                _compare(side, written, outputs[(sides[0] if side.weights == "f32" else side).engine, "f32"])
            contenders = [(side, worker) for side, worker in contenders if _contends(side, sides)]
    return sides


def best(sides: list[Side], engine: str, weights: str) -> Side | None:
    own = [side for side in sides if (side.engine, side.weights) == (engine, weights)]
    return max(own, key=lambda side: median(side.rates), default=None)


def _compare(side: Side, written: list[list[int]], reference: list[list[int]]) -> None:
    pairs = list(zip(written, reference, strict=True))
    side.identical = mean(ours == theirs for ours, theirs in pairs)
    side.likeness = mean(SequenceMatcher(None, ours, theirs, autojunk=False).ratio() for ours, theirs in pairs)
    if side.weights == "f32" and side.likeness < LEAST_LIKENESS:
        raise BenchError(f"{side.engine} in f32 shares only {side.likeness:.0%} of its tokens with the reference")


def _contends(side: Side, sides: list[Side]) -> bool:
    leader = best(sides, side.engine, side.weights) or side
    return side.engine != "transformers" and median(side.rates) * BEHIND_SETTING >= median(leader.rates)
