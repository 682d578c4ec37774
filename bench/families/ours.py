"""Plait, in a process of its own for each measurement, so that its peak memory is its own."""

import random
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import plait


def rates(folder: Path, weight_dtype: str, *, prompt: int, decoded: int) -> dict[str, float]:
    """Tokens a second, and the megabytes that the weights and the sequences' state do not account for."""
    generator = plait.Generator(folder, weight_dtype=weight_dtype)
    generator.generate([random_ids(8)], max_new_tokens=2)
    figures = {
        f"prefill of {prompt}": prompt / _seconds(lambda: generator.generate([random_ids(prompt)], max_new_tokens=1))
    }
    if decoded:
        figures["decode"] = decoded / _seconds(
            lambda: generator.generate([[5]], max_new_tokens=decoded, eos_token_id=[])
        )
        figures["bytes a second"] = figures["decode"] * generator.info.step_bytes
    return figures | {"other MB": (peak_memory() - generator.info.weight_bytes - generator.stats().peak_kv_bytes) / 1e6}


def share_with_adapters(folder: Path, weight_dtype: str, adapters: list[Path], rounds: int) -> float:
    """The rate of 16 sequences that are spread over the adapters, as a share of that with none."""
    generator = plait.Generator(folder, weight_dtype=weight_dtype, adapters={each.name: each for each in adapters})

    def run(names: list[str | None]) -> None:
        submit = partial(generator.submit, max_new_tokens=24, eos_token_id=[])
        for request in [submit(random_ids(2), adapter=names[index % len(names)]) for index in range(16)]:
            request.result()

    plain, mixed = partial(run, [None]), partial(run, [each.name for each in adapters])
    mixed()
    return median(_seconds(plain) / _seconds(mixed) for _ in range(rounds))


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def random_ids(count: int) -> list[int]:
    return random.choices(range(100, 30_000), k=count)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
