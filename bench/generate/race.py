"""Starts the sides for one model and width, checks that they agree, and times them in turns."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
# The most that a side may fall short of the reference on average, in nats. Chance is near 3.7 on the random model.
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
        self._workers: dict[Side, Worker] = {}
        self._checked: dict[Side, tuple[str, float]] = {}  # Version and shortfall.
        with ExitStack() as self._stack:
            has_plait = any(side.engine == PLAIT for lineup in lineups.values() for side in lineup)
            self._limits = self._start_limits() if has_plait else {}
            for name, lineup in lineups.items():
                if lineup:
                    yield name, self._time(WORKS[name], lineup)

    def _keep_running(self, sides: list[Side]) -> None:
        """Stops all others first: every setting of the large model at once would not fit in memory."""
        for side in self._workers.keys() - sides:
            self._workers.pop(side).stop()
        for side in sides:
            if side not in self._workers:
                log.info("starting %s", side)
                side.convert(self.checkpoint)
                self._workers[side] = self._stack.enter_context(side.start(self.checkpoint, self.threads))

    def _start_limits(self) -> dict[str, tuple[Worker, str]]:
        machine = self._stack.enter_context(Worker(PLAIT_PYTHON, "bench.generate.limits:Limits", self.threads))
        onednn = self._stack.enter_context(
            Worker(PEER_PYTHON, "bench.generate.onednn:BareMatmul", self.checkpoint, self.width, self.threads)
        )
        return {"bandwidth": (machine, "read_bandwidth"), "peak": (machine, "peak_rate"), "onednn": (onednn, "rate")}

    def _check_agreement(self, sides: list[Side]) -> None:
        """Covers both ways of running that are timed: a stream, and a ragged batch."""
        log.info("checking that all sides agree")
        first, second, third = windows(DEFAULT_TEXT, 3, 12)
        alone, together = Request(first, 8), [Request(second, 4), Request(third[:9], 6)]
        answers = []
        for side in sides:
            worker = self._workers[side]
            answers.append([(alone, worker.call("timed_stream", alone)[0])])
            if side.batches:
                answers[-1] += zip(together, worker.call("timed_serve", together)[0], strict=True)
        shortfalls = dict(zip(sides, self.reference.call("shortfalls", answers), strict=True))
        self.reference.wait_until_idle()
        for side, shortfall in shortfalls.items():
            log.info("%s: %.3f nats a token short of transformers in f32", side, shortfall)
            if not shortfall <= TOLERANCES[side.narrowest(self.width)]:
                raise BenchError(f"{side} disagrees with transformers in f32, by {shortfall:.2f} nats a token")
            self._checked[side] = self._workers[side].call("describe"), shortfall

    def _time(self, work: Work, lineup: list[Side]) -> Outcome:
        unchecked = [side for side in lineup if side not in self._checked]
        self._keep_running(unchecked if work.fresh_process else lineup)
        if unchecked:
            self._check_agreement(unchecked)
        if work.fresh_process:
            self._keep_running([])

        contenders = [Entry(side, *self._checked[side]) for side in lineup]
        outcome = Outcome(f"{cpu.name()}; threads: {self.threads}", contenders)
        deadline = time.monotonic() + self.seconds
        for turn in range(self.repeats):
            requests = work.draw(self._random)
            for name in work.limits if self._limits else ():
                worker, method = self._limits[name]
                outcome.limits.setdefault(name, []).append(worker.call(method))
                worker.wait_until_idle()
            for entry in contenders[:: -1 if turn % 2 else 1]:
                with self._turn(work, entry.side) as worker:
                    for metric, value in work.measure(worker, requests).items():
                        entry.samples.setdefault(metric, []).append(value)
                        log.info("%s: %s %.4g", entry.side, metric, value)
                    entry.peak_memory = worker.peak_memory()
                    if entry.side.engine == PLAIT:
                        outcome.plait_sizes = worker.call("sizes")
            contenders = [entry for entry in contenders if _contends(entry, outcome)]
            if time.monotonic() > deadline:
                break
        return outcome

    @contextmanager
    def _turn(self, work: Work, side: Side) -> Iterator[Worker]:
        if work.fresh_process:
            with side.start(self.checkpoint, self.threads) as worker:
                yield worker
        else:
            worker = self._workers[side]
            worker.call("timed_stream", Request([0], 1))  # Wakes threads, and pages mapped weights back in.
            yield worker
            worker.wait_until_idle()


def _contends(entry: Entry, outcome: Outcome) -> bool:
    def is_close(metric: str) -> bool:
        best = {engine: other.merit(metric) for engine, other in outcome.best_by_engine(metric).items()}
        best_peer = max(merit for engine, merit in best.items() if engine != PLAIT)
        return entry.merit(metric) >= max(best_peer / BEHIND_PEER, best[entry.side.engine] / BEHIND_SETTING)

    return entry.side.engine == PLAIT or any(map(is_close, entry.samples))
