"""Times Plait's collectives beside Open MPI and Gloo, and prints Markdown tables."""

from collections.abc import Iterator
from itertools import product
from statistics import geometric_mean, median

import plait
from bench.markdown import figure, table, verdict
from bench.ranks import Sides, main, ratio, under_mpirun, under_torchrun

KB, MB = 1 << 10, 1 << 20
SIZES = [4 * KB, 32 * KB, 256 * KB, 4 * MB, 64 * MB]
ALL_REDUCES = ["all_reduce", "all_reduce_in_place"]
OTHERS = ["all_gather", "reduce_scatter", "all_to_all", "broadcast"]


def label(size: int) -> str:
    return f"{size // MB} MB" if size >= MB else f"{size // KB} KB" if size >= KB else f"{size} B"


def beside_mpi(ranks: int, works: list[tuple[str, int]], rounds: int) -> dict[tuple[str, int], Sides]:
    return under_mpirun("beside_mpi", ranks, works, rounds)


def mpi_table(results: dict[tuple[str, int], Sides], targets: dict[tuple[str, int], tuple[float, float]]) -> str:
    def cells(work: tuple[str, int]) -> Iterator[str]:
        sides = results[work]
        yield from (work[0], label(work[1]), figure(sides["mpi"]))
        for side, target in zip(("ordinary", "registered"), targets.get(work, (0, 0)), strict=True):
            yield figure(sides[side])
            yield f"{ratio(sides, side):.2f}x" + (
                f"; {verdict(f'{target:g}x', ratio(sides, side) >= target)}" * bool(target)
            )

    header = ["Operation", "Size", "Open MPI (µs)", "Ordinary (µs)", "Ratio", "Registered (µs)", "Ratio"]
    return table(header, ([*cells(work)] for work in results))


def all_reduce(rounds: int) -> str:
    works = list(product(ALL_REDUCES, SIZES))
    return mpi_table(beside_mpi(2, works, rounds), {work: (1.5, 3 if work[1] >= 4 * MB else 2) for work in works})


def others(rounds: int) -> str:
    results = beside_mpi(2, list(product(OTHERS, SIZES)), rounds)
    means = {name: geometric_mean(ratio(results[name, size], "registered") for size in SIZES) for name in OTHERS}
    rows = [[name, f"{mean:.2f}x", verdict("1.2x", mean >= 1.2)] for name, mean in means.items()]
    return f"{mpi_table(results, {})}\n\n{table(['Registered', 'Geometric mean', 'Target'], rows)}"


def latency(rounds: int) -> str:
    results = beside_mpi(2, [(name, 8) for name in ["all_reduce", *OTHERS]], rounds)
    rows = []
    for (name, _), sides in results.items():
        share = median(sides["ordinary"]) / median(results["all_reduce", 8]["mpi"])
        rows.append(
            [name, figure(sides["mpi"]), figure(sides["ordinary"]), f"{share:.2f}", verdict("1.3", share <= 1.3)]
        )
    return table(["8 B", "Open MPI (µs)", "Plait (µs)", "Time over Open MPI's all-reduce", "Target"], rows)


def crowded(rounds: int) -> str:
    works = [("all_reduce", size) for size in (8, 4 * KB, 256 * KB, 4 * MB)]
    targets = dict.fromkeys(works, (1.0, 1.0))
    return "\n\n".join(f"{ranks} ranks:\n\n{mpi_table(beside_mpi(ranks, works, rounds), targets)}" for ranks in (4, 8))


def pytorch(rounds: int) -> str:
    results = under_torchrun("bench.comm.beside_gloo", rounds)
    waiting, alone = results.pop("waiting"), median(results["ddp"]["alone"])
    rows = []
    for name, sides in results.items():
        target = 0 if name == "ddp" else 15 if int(name) <= 256 * KB else 2 if int(name) == 64 * MB else 0
        gain = ratio(sides, "plait", "gloo")
        title = "DDP step, 8.4M weights" if name == "ddp" else f"All-reduce of {label(int(name))}"
        times = [figure([1e6 * time for time in sides[side]]) for side in ("gloo", "plait")]
        rows.append([title, *times, f"{gain:.2f}x", verdict(f"{target}x", gain >= target) if target else ""])
    return (
        f"{table(['torch.distributed', 'Gloo (µs)', 'Plait (µs)', 'Ratio', 'Target'], rows)}\n\n"
        f"Without DDP the step takes {1e6 * alone:,.0f} µs. "
        f"A waiting rank uses {waiting:.1%} of a core; {verdict('5%', waiting < 0.05)}."
    )


def schedules(rounds: int) -> str:
    rows = []
    for ranks, algorithm in product((16, 128, 1024), ("ring", "halving_doubling", "nhr", "sequential", "parallel")):
        needs = plait.comm.resources("all_reduce", 16 * MB, "f32", ranks=ranks, hosts=ranks // 8, algorithm=algorithm)
        megabytes = (f"{count / MB:.1f}" for count in (needs.sent_bytes, needs.network_bytes))
        rows.append([str(ranks), algorithm, str(needs.steps), *megabytes])
    header = ["Ranks", "Algorithm", "Steps", "MB sent by rank 0", "To other hosts"]
    return f"Calculated, not measured: an all-reduce of 64 MB, with 8 ranks on each host.\n\n{table(header, rows)}"


if __name__ == "__main__":
    main("comm", __doc__, [all_reduce, others, latency, crowded, pytorch, schedules])
