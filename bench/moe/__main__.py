"""Times the operators that span ranks, and a model split between two, and prints Markdown tables."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack
from statistics import median

from bench.markdown import figure, table, verdict
from bench.ranks import main, ratio, under_mpirun, under_torchrun


def judged(value: float, target: float) -> str:
    return f"{value:.2f}x; {verdict(f'{target:g}x', value >= target)}"


def mpi(rounds: int) -> str:
    results = under_mpirun("experts_beside_mpi", 2, [("exchange", count) for count in (8, 128, 4096)], rounds)
    rows = []
    for (_, tokens), sides in results.items():
        share = ratio(sides, "plait", "memcpy")
        of_memcpy = f"{share:.0%}" + (f"; {verdict('60%', share >= 0.6)}" if tokens >= 128 else "")
        rows.append(
            [f"{tokens:,}", figure(sides["mpi"]), figure(sides["plait"]), judged(ratio(sides, "plait"), 2), of_memcpy]
        )
    return table(["Tokens", "Open MPI (µs)", "Plait (µs)", "Ratio", "Share of memcpy"], rows)


def in_pytorch(work: str, rounds: int, title: str, other: str, target: float) -> str:
    rows = []
    for name, sides in under_torchrun("bench.moe.in_pytorch", work, rounds).items():
        times = (figure([1e6 * time for time in sides[side]]) for side in ("other", "plait"))
        rows.append([name, *times, judged(ratio(sides, "plait", "other"), target)])
    return table([title, f"{other} (µs)", "Plait (µs)", "Ratio"], rows)


def gloo(rounds: int) -> str:
    return in_pytorch("exchange", rounds, "Dispatch and combine", "Gloo", 5)


def mxfp8(rounds: int) -> str:
    works = [(name, tokens) for name in ("e5m2", "e4m3") for tokens in (128, 4096)]
    rows = [
        [
            name,
            f"{tokens:,}",
            figure(sides["memcpy"]),
            figure(sides["plait"]),
            judged(ratio(sides, "plait", "memcpy"), 0.5),
        ]
        for (name, tokens), sides in under_mpirun("experts_beside_mpi", 1, works, rounds).items()
    ]
    return table(["MXFP8 from bf16", "Tokens", "memcpy (µs)", "Plait (µs)", "Ratio"], rows)


def matmuls(rounds: int) -> str:
    return in_pytorch("matmuls", rounds, "Fused, f32", "Two steps", 1)


def split_runs(model: str, dtype: str, rounds: int) -> list[list[dict[str, float]]]:
    """Those of one rank, and those of two."""

    def start(rank: int, ranks: int) -> subprocess.Popen[str]:
        variables = os.environ | {"PLAIT_JOB": job, "PLAIT_RANK": str(rank), "PLAIT_RANKS": str(ranks)}
        command, pipe = [sys.executable, "-m", "bench.moe.generating", model, dtype], subprocess.PIPE
        return cleanup.enter_context(subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True))

    def run(leader: subprocess.Popen[str]) -> dict[str, float]:
        assert leader.stdin and leader.stdout
        print(file=leader.stdin, flush=True)
        return json.loads(leader.stdout.readline())  # type: ignore[no-any-return]

    with ExitStack() as cleanup:
        job = uuid.uuid4().hex
        start(1, 2)
        leaders = [start(0, 1), start(0, 2)]
        turns = [[run(leader) for leader in leaders] for _ in range(1 + rounds)]
    return [list(runs) for runs in zip(*turns[1:], strict=True)]


def generation(rounds: int) -> str:
    rows = []
    for size, dtype in (("135M", "bf16"), ("135M", "int8"), ("1.7B", "int8")):
        one, two = split_runs(f"HuggingFaceTB/SmolLM2-{size}-Instruct", dtype, rounds)
        held = two[0]["weights"] / one[0]["weights"]
        for work in ("decode", "prefill"):
            whole, split = ([run[work] for run in runs] for runs in (one, two))
            gain, share = judged(median(split) / median(whole), 0.85), f"{held:.0%}; {verdict('60%', held <= 0.6)}"
            rows.append([f"{size}, {dtype}, {work}", figure(whole), figure(split), gain, share])
    return table(["SmolLM2", "1 rank of 2 threads (tokens/s)", "2 ranks of 1", "Ratio", "Most weights held"], rows)


if __name__ == "__main__":
    main("moe", __doc__, [mpi, gloo, mxfp8, matmuls, generation])
