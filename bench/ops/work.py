"""One piece of work, done by Plait and by each of PyTorch's ways, checked and then timed in turns."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch

from bench.worker import BenchError
from plait import _native

Side = Callable[[], Any]
Peers = dict[str, Side]
PLAIT = "Plait"
TIMING = 0.1  # seconds
TOLERANCE = 0.03  # of a result's norm: a few roundings to bf16


@dataclass
class Limit:
    """What bounds the work: "peak" arithmetic, read "bandwidth" or "memcpy", with the operations or bytes needed."""

    kind: str
    amount: float
    dtype: str = "bf16"
    target: float | None = None

    def rate(self) -> float:
        threads = torch.get_num_threads()
        if self.kind == "peak":
            return float(_native.measure_peak_rate(self.dtype, threads))
        if self.kind == "bandwidth":
            return float(_native.measure_read_bandwidth(threads))
        source = torch.ones(int(self.amount) // 2, dtype=torch.uint8)
        target = source.clone()
        return self.amount / seconds(lambda: target.copy_(source))


@dataclass
class Work:
    title: str
    plait: Side
    peers: Peers
    ratio: float | None = None  # The target, against the best peer.
    limit: Limit | None = None
    check: tuple[Side, Side] | None = None  # Plait's and a peer's answers, where the timed ones are random.


@dataclass
class Outcome:
    times: dict[str, list[float]] = field(default_factory=dict)
    shares: list[float] = field(default_factory=list)

    @property
    def best_peer(self) -> str:
        return min((name for name in self.times if name != PLAIT), key=lambda name: median(self.times[name]))


def compiled(function: Callable[..., Any], *arguments: Any) -> Side:
    quick = torch.compile(function, dynamic=False)
    return lambda: quick(*arguments)


def with_backward(forward: Side, inputs: list[torch.Tensor], dout: torch.Tensor) -> Side:
    return lambda: torch.autograd.grad(forward(), inputs, dout)


def seconds(side: Side) -> float:
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < TIMING:
        side()
        calls += 1
    return elapsed / calls


def race(work: Work, repeats: int) -> Outcome:
    torch.compiler.reset()
    ours = work.plait()
    for name, peer in work.peers.items():
        theirs = peer()
        if work.check is None:
            _require_agreement(f"{work.title}: {name}", ours, theirs)
    if work.check:
        _require_agreement(work.title, work.check[0](), work.check[1]())
    outcome = Outcome()
    for turn in range(repeats):
        rate = work.limit.rate() if work.limit else None
        outcome.times.setdefault(PLAIT, []).append(seconds(work.plait))
        if work.limit and rate:
            outcome.shares.append(work.limit.amount / rate / outcome.times[PLAIT][-1])
        for name, side in [*work.peers.items()][:: -1 if turn % 2 else 1]:
            outcome.times.setdefault(name, []).append(seconds(side))
    return outcome


def _require_agreement(who: str, ours: Any, theirs: Any) -> None:
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    for one, other in pairs:
        if not (one.float() - other.float()).norm() <= TOLERANCE * other.float().norm():
            raise BenchError(f"{who} and Plait disagree")
