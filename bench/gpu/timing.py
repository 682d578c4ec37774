"""Timing calls that queue their work on PyTorch's stream."""

import time
from collections.abc import Callable, Sequence

import torch

_WARM_UPS = 3


def seconds_in_turns(sides: Sequence[Callable[[], object]], repeats: int, calls: int = 10) -> list[list[float]]:
    """For each side, `repeats` times of one call. Each is the mean of `calls` in a row, with the host's share."""

    def seconds(side: Callable[[], object], count: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(count):
            side()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / count

    for side in sides:
        seconds(side, _WARM_UPS)
    rounds = [[seconds(side, calls) for side in sides] for _ in range(repeats)]
    return [list(times) for times in zip(*rounds, strict=True)]
