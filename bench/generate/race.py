"""Starts the sides for one model and width, checks that they agree, and times them in turns."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

from bench import cpu
from bench.generate.engines import Request
from bench.generate.models import DEFAULT_TEXT, windows
from bench.generate.results import Entry, Outcome
from bench.generate.sides import PLAIT, Side
from bench.generate.works import WORKS, Work
from bench.paths import PEER_PYTHON, PLAIT_PYTHON
from bench.worker import BenchError, Worker

# A side is not timed again once it is this many times slower than the best peer, or than its own engine's best.
BEHIND_PEER, BEHIND_SETTING = 3.0, 1.25
# The most that a side may fall short of the reference on average, in nats.
TOLERANCES = {"bf16": 0.02, "int8": 0.15, "int4": 1.5}

log = logging.getLogger(__name__)


@dataclass
class Race:
    checkpoint: Path
    reference: Worker
    width: str
    threads: int
    repeats: int
    seconds: float

    def run(self, lineups: dict[str, list[Side]]) -> Iterator[tuple[str, Outcome]]:
        """Takes the sides of each work, and yields each work's outcome."""
        self._random = Random(0)
        with ExitStack() as self._stack:
            everyone = dict.fromkeys(side for lineup in lineups.values() for side in lineup)
            self._workers = {side: self._start(side) for side in everyone}
            shortfalls = self._check_agreement()
            self._limits = self._start_limits() if any(side.engine == PLAIT for side in everyone) else {}
            for name, lineup in lineups.items():
                entries = [Entry(side, self._workers[side].call("describe"), shortfalls[side]) for side in lineup]
                if entries:
                    yield name, self._time(WORKS[name], Outcome(f"{cpu.name()}; threads: {self.threads}", entries))

    def _start(self, side: Side) -> Worker:
        log.info("starting %s", side)
        side.convert(self.checkpoint)
        return self._stack.enter_context(side.start(self.checkpoint, self.threads))

    def _start_limits(self) -> dict[str, tuple[Worker, str]]:
        machine = self._stack.enter_context(Worker(PLAIT_PYTHON, "bench.generate.limits:Limits", self.threads))
        onednn = self._stack.enter_context(
            Worker(PEER_PYTHON, "bench.generate.onednn:BareMatmul", self.checkpoint, self.width, self.threads)
        )
        return {"bandwidth": (machine, "read_bandwidth"), "peak": (machine, "peak_rate"), "onednn": (onednn, "rate")}

    def _check_agreement(self) -> dict[Side, float]:
        """Covers both ways of running that are timed: a stream, and a ragged batch."""
        log.info("checking that all sides agree")
        first, second, third = windows(DEFAULT_TEXT, 3, 12)
        alone, together = Request(first, 8), [Request(second, 4), Request(third[:9], 6)]
        answers = []
        for side, worker in self._workers.items():
            answers.append([(alone, worker.call("timed_stream", alone)[0])])
            if side.batches:
                answers[-1] += zip(together, worker.call("timed_serve", together)[0], strict=True)
        shortfalls = dict(zip(self._workers, self.reference.call("shortfalls", answers), strict=True))
        self.reference.wait_until_idle()
        for side, shortfall in shortfalls.items():
            log.info("%s: %.3f nats a token short of transformers in f32", side, shortfall)
            if not shortfall <= TOLERANCES[self.width]:
                raise BenchError(f"{side} disagrees with transformers in f32, by {shortfall:.2f} nats a token")
        return shortfalls

    def _time(self, work: Work, outcome: Outcome) -> Outcome:
        deadline = time.monotonic() + self.seconds
        contenders = outcome.entries
        for turn in range(self.repeats):
            requests = work.draw(self._random)
            for name in work.limits if self._limits else ():
                worker, method = self._limits[name]
                outcome.limits.setdefault(name, []).append(worker.call(method))
                worker.wait_until_idle()
            for entry in contenders[:: -1 if turn % 2 else 1]:
                self._measure(work, requests, entry)
            contenders = [entry for entry in contenders if _contends(entry, outcome)]
            if time.monotonic() > deadline:
                break
        for side, worker in self._workers.items():
            if side.engine == PLAIT:
                outcome.plait_sizes = worker.call("sizes")
        return outcome

    def _measure(self, work: Work, requests: list[Request], entry: Entry) -> None:
        worker = self._workers[entry.side]
        worker.call("timed_stream", Request([0], 1))  # Wakes threads, and pages mapped weights back in.
        figures = work.measure(worker, partial(entry.side.start, self.checkpoint, self.threads), requests)
        worker.wait_until_idle()
        entry.peak_memory = worker.peak_memory()
        for metric, value in figures.items():
            entry.samples.setdefault(metric, []).append(value)
            log.info("%s: %s %.4g", entry.side, metric, value)


def _contends(entry: Entry, outcome: Outcome) -> bool:
    def is_close(metric: str) -> bool:
        best = {engine: other.merit(metric) for engine, other in outcome.best_by_engine(metric).items()}
        best_peer = max(merit for engine, merit in best.items() if engine != PLAIT)
        return entry.merit(metric) >= max(best_peer / BEHIND_PEER, best[entry.side.engine] / BEHIND_SETTING)

    return entry.side.engine == PLAIT or any(map(is_close, entry.samples))
